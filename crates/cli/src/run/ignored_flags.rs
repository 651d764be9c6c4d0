//! The flags that `flexor run` accepts and reports as having no effect.

use super::Arguments;

impl Arguments {
    pub(super) fn ignored_flags(&self) -> Vec<String> {
        let groups: [(&[_], _); 6] = [
            (&[("--monitor-interval", self.monitor_interval.is_some())], "a worker's exit is seen at once"),
            (
                &[("--exit-barrier-timeout", self.exit_barrier_timeout.is_some())],
                "a job ends when all of its workers have",
            ),
            (
                &[("--start-method", self.start_method.is_some())],
                "each worker is a process of its own, as under torchrun",
            ),
            (
                &[
                    ("--event-log-handler", self.event_log_handler.is_some()),
                    ("--logs-specs", self.logs_specs.is_some()),
                ],
                "Flexor loads no plug-ins",
            ),
            (
                &[
                    ("--numa-binding", self.numa_binding.is_some()),
                    ("--numa-affinity", self.numa_affinity),
                    ("--membind-policy", self.membind_policy.is_some()),
                ],
                "workers are not bound to cores or memory",
            ),
            (
                &[
                    ("--auto-tunning", self.auto_tunning),
                    ("--save-at-breakpoint", self.save_at_breakpoint),
                    ("--accelerator", self.accelerator.is_some()),
                    ("--training-port", self.training_port.is_some()),
                    ("--ucp_device_type", self.ucp_device_type.is_some()),
                ],
                "it configures a part of DLRover",
            ),
        ];
        groups.into_iter().flat_map(|(flags, why)| no_effect(flags, why)).collect()
    }

    pub(super) fn flags_ignored_in_a_pod(&self) -> Vec<String> {
        let meeting = [
            ("--standalone", self.standalone),
            ("--rdzv-backend", self.rdzv_backend.is_some()),
            ("--rdzv-endpoint", self.rdzv_endpoint.is_some()),
            ("--rdzv-conf", self.rdzv_conf.is_some()),
            ("--node-rank", self.node_rank.is_some()),
            ("--master-addr", self.master_addr.is_some()),
            ("--master-port", self.master_port.is_some()),
            ("--local-addr", self.local_addr.is_some()),
        ];
        let policies = [
            ("--heartbeat-timeout", self.heartbeat_timeout.is_some()),
            ("--hang-timeout", self.hang_timeout.is_some()),
            ("--resize-deadline", self.resize_deadline.is_some()),
            ("--fault-grace", self.fault_grace.is_some()),
            ("--shutdown-timeout", self.shutdown_timeout.is_some()),
        ];
        [
            no_effect(&meeting, "the job's pods meet through its coordinator"),
            no_effect(&policies, "the job's spec sets this"),
        ]
        .concat()
    }
}

/// A note for each of `flags` that was given.
pub fn no_effect(flags: &[(&str, bool)], why: &str) -> Vec<String> {
    flags.iter().filter(|(_, given)| *given).map(|(flag, _)| format!("{flag} has no effect: {why}")).collect()
}
