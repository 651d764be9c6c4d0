//! What a pod needs of a node, by the default scheduler's rules. Inter-pod affinity and volumes are not modelled.

use std::collections::BTreeMap;

use flexor_api::quantity;
use flexor_brain::Resources;
use k8s_openapi::api::core::v1::{Node, NodeSelector, NodeSelectorRequirement, Taint, Toleration};
use serde::Deserialize;
use serde_json::Value;

/// Amounts of resources by name: `cpu` in thousandths, and the rest in units.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResourceList(pub BTreeMap<String, u64>);

/// The nodes that a pod may go to.
#[derive(Clone, Debug, Default)]
pub struct NodeConstraints {
    name: Option<String>,
    selector: BTreeMap<String, String>,
    affinity: Option<NodeSelector>,
    tolerations: Vec<Toleration>,
    avoided: Vec<String>,
}

/// What decides which pods go to a node.
#[derive(Clone, Debug, Default)]
pub struct NodeView {
    pub name: String,
    pub allocatable: ResourceList,
    labels: BTreeMap<String, String>,
    /// The taints that keep new pods off. A node that is cordoned or not ready has one too.
    taints: Vec<Taint>,
}

impl ResourceList {
    /// What the pod with this `spec` takes from its node.
    pub fn of_pod(spec: &Value) -> Self {
        let list = |key: &str| spec[key].as_array().into_iter().flatten();
        let mut running = Self::default();
        let mut starting = Self::default();
        for init in list("initContainers") {
            let mut with_it = running.clone();
            with_it.merge(Self::requested(&init["resources"]), u64::saturating_add);
            match init["restartPolicy"] == "Always" {
                true => running = with_it,
                false => starting.merge(with_it, u64::max),
            }
        }
        list("containers").for_each(|it| running.merge(Self::requested(&it["resources"]), u64::saturating_add));
        running.merge(starting, u64::max);
        running.0.extend(Self::of_list(&spec["resources"]["requests"]).0);
        running.merge(Self::of_list(&spec["overhead"]), u64::saturating_add);
        running.0.insert("pods".into(), 1);
        running
    }

    /// Reads a map such as a container's `requests`.
    pub fn of_list(list: &Value) -> Self {
        let amount = |(name, amount): (&String, &Value)| {
            let is_cpu = matches!(name.as_str(), "cpu" | "requests.cpu");
            Some((name.clone(), if is_cpu { quantity::thousandths(amount) } else { quantity::bytes(amount) }?))
        };
        Self(list.as_object().into_iter().flatten().filter_map(amount).collect())
    }

    /// Converts to the brain's units. The resources named in `accelerators` are added up.
    pub fn resources<'a>(&self, accelerators: impl IntoIterator<Item = &'a str>) -> Resources {
        Resources {
            accelerators: accelerators.into_iter().map(|name| self.of(name)).fold(0, u64::saturating_add),
            millicores: self.of("cpu"),
            memory_bytes: self.of("memory"),
            pods: self.of("pods"),
        }
    }

    pub fn of(&self, resource: &str) -> u64 {
        self.0.get(resource).copied().unwrap_or(0)
    }

    /// A container's requests. A limit with no request counts as one.
    fn requested(resources: &Value) -> Self {
        let mut requested = Self::of_list(&resources["limits"]);
        requested.0.extend(Self::of_list(&resources["requests"]).0);
        requested
    }

    fn merge(&mut self, other: Self, combine: fn(u64, u64) -> u64) {
        for (name, amount) in other.0 {
            let own = self.0.entry(name).or_default();
            *own = combine(*own, amount);
        }
    }
}

impl NodeConstraints {
    /// Reads them from a pod `spec`. It is assumed to tolerate a taint named after its `accelerator`, since many
    /// clusters add that toleration.
    pub fn of_pod(spec: &Value, accelerator: Option<&str>, avoided: &[String]) -> Self {
        let mut tolerations = Vec::<Toleration>::deserialize(&spec["tolerations"]).unwrap_or_default();
        let exists = Toleration { operator: Some("Exists".into()), ..Toleration::default() };
        tolerations.extend(accelerator.map(|name| Toleration { key: Some(name.into()), ..exists }));
        let affinity = &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        Self {
            name: spec["nodeName"].as_str().filter(|name| !name.is_empty()).map(String::from),
            selector: BTreeMap::deserialize(&spec["nodeSelector"]).unwrap_or_default(),
            affinity: NodeSelector::deserialize(affinity).ok(),
            tolerations,
            avoided: avoided.to_vec(),
        }
    }

    pub fn includes(&self, node: &NodeView) -> bool {
        let has_affinity = |affinity: &NodeSelector| {
            affinity.node_selector_terms.iter().any(|term| {
                let of_labels =
                    term.match_expressions.iter().flatten().map(|it| meets_requirement(it, node.labels.get(&it.key)));
                let of_name = term.match_fields.iter().flatten().map(|it| meets_requirement(it, Some(&node.name)));
                of_labels.chain(of_name).reduce(|all, one| all && one).unwrap_or(false)
            })
        };
        self.name.as_ref().is_none_or(|name| *name == node.name)
            && !self.avoided.contains(&node.name)
            && self.selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && self.affinity.as_ref().is_none_or(has_affinity)
            && node.taints.iter().all(|taint| self.tolerations.iter().any(|it| tolerates(it, taint)))
    }
}

impl From<Node> for NodeView {
    fn from(node: Node) -> Self {
        let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        taints.retain(|taint| taint.effect != "PreferNoSchedule");
        Self {
            name: node.metadata.name.unwrap_or_default(),
            allocatable: ResourceList::of_list(&serde_json::json!(node.status.and_then(|status| status.allocatable))),
            labels: node.metadata.labels.unwrap_or_default(),
            taints,
        }
    }
}

fn meets_requirement(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let numbers = || Some((value?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match requirement.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let allows = |field: &Option<String>, theirs: &str| field.as_ref().is_none_or(|it| it.is_empty() || it == theirs);
    allows(&toleration.key, &taint.key)
        && allows(&toleration.effect, &taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || text(&toleration.value) == text(&taint.value))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_takes_its_containers_and_sidecars_or_its_largest_start_and_then_its_overhead() {
        let asks = |cpu, memory| json!({"requests": {"cpu": cpu}, "limits": {"cpu": 9, "memory": memory}});
        let spec = json!({
            "initContainers": [{"restartPolicy": "Always", "resources": asks("100m", 1)}, {"resources": asks("3", 2)}],
            "containers": [{"resources": asks("0.5", 10)}, {"resources": {"limits": {"a.io/gpu": "2"}}}],
            "overhead": {"memory": 100},
        });
        let expected = Resources { accelerators: 2, millicores: 3100, memory_bytes: 111, pods: 1 };
        assert_eq!(ResourceList::of_pod(&spec).resources(["a.io/gpu"]), expected);
    }

    #[test]
    fn selectors_affinity_and_taints_decide_which_nodes_a_pod_may_go_to() {
        let taints = [json!({"key": "team", "value": "nlp", "effect": "NoSchedule"})];
        let node = json!({"metadata": {"name": "n", "labels": {"zone": "a", "gen": "9"}}, "spec": {"taints": taints}});
        let node = NodeView::from(Node::deserialize(node).unwrap());
        let term =
            |key, operator, value| json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]});
        let any_of = |terms: &[Value]| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        let cases = [
            ("nodeSelector", json!({"zone": "a"}), true),
            ("nodeSelector", json!({"zone": "b"}), false),
            ("nodeName", json!("m"), false),
            ("affinity", any_of(&[term("zone", "In", "b"), term("gen", "Gt", "8")]), true),
            ("affinity", any_of(&[term("zone", "NotIn", "a"), json!({})]), false),
            ("tolerations", json!([{"key": "team", "value": "nlp"}]), true),
            ("tolerations", json!([{"key": "team", "value": "vision"}]), false),
            ("tolerations", json!([{"operator": "Exists", "effect": "NoExecute"}]), false),
        ];
        for (field, value, expected) in cases {
            let mut spec = json!({"tolerations": [{"operator": "Exists"}]});
            spec[field] = value;
            assert_eq!(NodeConstraints::of_pod(&spec, None, &[]).includes(&node), expected, "{spec}");
            assert!(!NodeConstraints::of_pod(&spec, None, &["n".into()]).includes(&node));
        }
    }
}
