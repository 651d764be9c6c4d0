"""`flexor validate` on manifests and ScalePlans."""

import codecs
import json

import pytest
from harness import ROOT, flexor, scale_plan
from harness.manifests import INVALID, VALID

EXAMPLE = (ROOT / "examples" / "gpt" / "job.yaml").read_text()


@pytest.mark.parametrize("name", VALID)
def test_a_valid_manifest_passes(name):
    result = flexor("validate", "-", input=json.dumps(VALID[name]))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", INVALID)
def test_a_wrong_manifest_is_refused_with_the_field_and_the_cure(name):
    manifest, field, advice = INVALID[name]
    result = flexor("validate", "-", input=json.dumps(manifest))
    assert result.returncode == 1 and field in result.stderr and advice in result.stderr, result.stderr


def test_a_plan_must_name_its_job_in_its_spec_or_in_dlrovers_label():
    plan = scale_plan(ownerJob=None)
    result = flexor("validate", "-", input=json.dumps(plan))
    assert result.returncode == 1 and "ownerJob" in result.stderr and "required" in result.stderr, result.stderr

    plan["metadata"]["labels"] = {"elasticjob.dlrover/name": "job"}
    assert flexor("validate", "-", input=json.dumps(plan)).returncode == 0


@pytest.mark.parametrize(
    "content",
    [
        EXAMPLE.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + EXAMPLE.encode(),
        EXAMPLE.encode("utf-16"),
        f"---\n# nothing\n---\nkind: ConfigMap\n---\n{EXAMPLE}---\n".encode(),
    ],
    ids=["crlf", "bom", "utf-16", "several-documents"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "job.yaml").write_bytes(content)
    result = flexor("validate", tmp_path / "job.yaml")
    assert result.returncode == 0 and "ElasticJob gpt is valid" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"", "it is empty"),
        (b"\x80\x81", "save it as UTF-8"),
        (b"spec: [", "not valid YAML"),
        (b"just words", "expected a map"),
        (b"#" * (4 << 20), "over 3 MiB"),
        (EXAMPLE.replace("minReplicas", "minreplica").encode(), "did you mean `minReplicas`"),
        (EXAMPLE.replace("kind: ElasticJob", "kind: ElasticJobs").encode(), "use ElasticJob"),
    ],
    ids=["empty", "binary", "syntax", "scalar", "huge", "misspelt", "kind"],
)
def test_a_bad_file_is_named_and_does_not_hide_the_next(tmp_path, content, advice):
    (tmp_path / "bad.yaml").write_bytes(content)
    result = flexor("validate", tmp_path / "bad.yaml", ROOT / "examples" / "gpt" / "job.yaml")
    assert result.returncode == 1 and "bad.yaml" in result.stderr and advice in result.stderr, result.stderr
    assert "gpt is valid" in result.stdout


def test_a_checkpoint_folder_that_would_go_with_the_pod_is_refused():
    for volume, words in [("emptyDir: {}", "emptyDir volume"), ("persistentVolumeClaim: {claimName: a}", "no volume")]:
        job = EXAMPLE.replace("persistentVolumeClaim: {claimName: checkpoints}", volume)
        path = "/app/checkpoints/gpt" if "emptyDir" in volume else "/checkpoints/gpt"
        result = flexor("validate", "-", input=job.replace("path: checkpoints/gpt", f"path: {path}"))
        assert result.returncode == 1 and words in result.stderr and "Mount a volume" in result.stderr, result.stderr


@pytest.mark.parametrize("kind", ["scaleplan", "ScalePlan."])
def test_a_misspelt_kind_is_the_only_complaint(kind):
    result = flexor("validate", "-", input=json.dumps(scale_plan() | {"kind": kind}))
    assert result.stderr == f'-: kind: "{kind}" is not supported: use ElasticJob or ScalePlan\n'


def test_a_scale_plan_of_another_api_group_is_refused():
    result = flexor("validate", "-", input=json.dumps(scale_plan() | {"apiVersion": "v1"}))
    assert result.returncode == 1 and "use elastic.iml.github.io/v1alpha1" in result.stderr, result.stderr
