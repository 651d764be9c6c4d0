"""`flexor simulate`, on a workload whose times can be worked out by hand, and on its example."""

import codecs
import json
from xml.etree import ElementTree

import pytest
from harness import flexor

HEADER = "name,time,application,num_replicas,batch_size\n"
JOBS = f"{HEADER}größer,10.5,toy,4,64\nb,70,toy,2,64\n"


@pytest.fixture
def simulate(tmp_path):
    """Its one application takes 1,000 steps, of 4 / GPUs seconds."""
    (toy := tmp_path / "profiles" / "toy").mkdir(parents=True)
    rows = [f"{gpus},{size},{size / 16},0\n" for gpus in (1, 2, 3, 4, 44) for size in (8, 64)]
    (toy / "placements.csv").write_text("placement,local_bsz,step_time,sync_time\n" + "".join(rows))
    (toy / "validation-64.csv").write_text("progress,grad_sqr,grad_var\n400,1,1\n1000,1,1\n")

    def run(jobs, *flags, fails=False):
        (tmp_path / "jobs.csv").write_bytes(jobs.encode() if isinstance(jobs, str) else jobs)
        result = flexor("simulate", "--workload", tmp_path / "jobs.csv", "--profiles", toy.parent, "--json", *flags)
        assert result.returncode == fails, result.stderr
        return result.stderr if fails else json.loads(result.stdout)

    return run


def ends(report):
    return [job["arrival_s"] + job["completion_s"] for job in report["jobs"]]


def test_rigid_policies_decide_each_minute_and_only_tiresias_passes_a_job_that_does_not_fit(simulate):
    jobs = f"{HEADER}a,10,toy,2,64\nb,20,toy,4,64\nc,30,toy,2,64\n"
    fifo = simulate(jobs, "--nodes=1", "--policy=fifo")
    tiresias = simulate(jobs, "--nodes=1", "--policy=tiresias")
    assert ends(fifo) == pytest.approx([60 + 30 + 2000, 2100 + 30 + 1000, 3180 + 30 + 2000])
    assert ends(tiresias) == pytest.approx([2090, 3130, 2090])
    assert tiresias["gpu_hours"] == pytest.approx((2 * 2 * 2030 + 4 * 1030) / 3600)


def test_our_policy_grows_only_as_far_as_it_has_measured(simulate):
    report = simulate(f"{HEADER}a,0,toy,1,64\n", "--nodes=1")
    steps = 12 / 4 + 10 / 2  # While it is timed on one GPU, and on two.
    assert (report["resize_s"], report["resizes"]) == (2, 2)
    assert ends(report) == pytest.approx([2 + 12 + 2 + 10 + 2 + 1000 - steps])


def test_a_fault_stops_a_rigid_job_and_shrinks_ours(simulate, tmp_path):
    events = [("fault_start", 200), ("fault_start", 300), ("fault_end", 400), ("fault_end", 5000)]
    trace = [{"node_id": "n", "event_type": kind, "event_time": 3 + second / 86400} for kind, second in events]
    (tmp_path / "faults.json").write_text(json.dumps(trace))
    jobs = f"{HEADER}a,0,toy,8,64\n"
    flags = ["--nodes=2", "--faults", tmp_path / "faults.json", "--faults-from=3"]
    assert ends(simulate(jobs, *flags, "--policy=tiresias")) == pytest.approx([5040 + 30 + 500 - 110])
    assert ends(simulate(jobs, *flags)) == pytest.approx([202 + 1000 - 198 * 2])

    (tmp_path / "faults.json").write_text(json.dumps(trace[:1]))
    assert "can never run" in simulate(jobs, *flags, "--policy=fifo", fails=True)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + JOBS.replace("\n", "\r\n").encode(),
        JOBS.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + JOBS.replace(",", ";").replace(".", ",") + ";;;;\n",
        'Jobs of May\n\nBatch Size, Name,Time,Application,Num Replicas,\n64,b,70,Toy,2.0\n"64","größer",10.5,toy,4,\n',
    ],
    ids=["bom-and-crlf", "utf-16-tabs", "semicolons", "by-hand"],
)
def test_a_workload_reads_the_same_however_it_was_saved(simulate, saved):
    assert simulate(saved) == simulate(JOBS)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("a,NaN,toy,1,64", "on line 2, time is `NaN`"),
        ("a,0,../toy,1,64", "the profiles are toy"),
        ("a,,toy,1,64", "on line 2, time is empty"),
        ("a,0,toy,0,64", "num_replicas is `0`"),
        ("a,0,toy,1,64.000", "no thousands separator"),
        ("a,0,toy,1,2,048", "more fields than the header"),
        ("a,0,toy,65,64", "the cluster has 64"),
        ("", "no rows"),
    ],
)
def test_a_bad_row_is_named(simulate, row, words):
    assert words in simulate(HEADER + row, fails=True)


def with_times(separator, *times):
    rows = [HEADER.strip().split(","), *(["1.5", time, "toy", "1", "64"] for time in times)]
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("separator", "times", "seconds"),
    [
        (";", ["1.200", "10,5"], [10.5, 1200]),
        (";", ["1.200", "1.300,5"], [1200, 1300.5]),
        (";", ["1.200", "10.5"], [1.2, 10.5]),
        (";", ["1.200", "0.125"], [0.125, 1.2]),
        (";", ["1,200", "10.5"], [10.5, 1200]),
        (";", ["1,200"], [1.2]),
        (";", ["1\u00a0200", "1 300,5"], [1200, 1300.5]),
        ("\t", ["1.200", "10,5"], [10.5, 1200]),
        (",", ["1.200"], [1.2]),
        (",", ['"1,200"', "10.5"], [10.5, 1200]),
    ],
)
def test_a_point_or_a_comma_means_what_the_rest_of_the_file_shows(simulate, separator, times, seconds):
    assert [job["arrival_s"] for job in simulate(with_times(separator, *times))["jobs"]] == seconds


@pytest.mark.parametrize(
    ("separator", "times"),
    [(";", ["1.200"]), (";", ["1.200", "10,5", "10.5"]), ("\t", ["1.200"]), ("|", ["1,200"]), (",", ['"1,200"'])],
)
def test_a_number_that_may_be_read_in_two_ways_is_refused_with_both(simulate, separator, times):
    refusal = simulate(with_times(separator, *times), fails=True)
    assert f"on line 2, time is `{times[0].strip(chr(34))}`: it may mean 1200 or 1.2: write one of those" in refusal


def test_a_count_may_have_the_files_thousands_separator(simulate):
    assert simulate(f"{HEADER}a,0.5,toy,4,1024\n") == simulate(f"{HEADER.replace(',', ';')}a;0,5;toy;4;1.024\n")


def test_a_profile_with_semicolons_is_held_to_the_same_rule(simulate, tmp_path):
    (tmp_path / "profiles/toy/validation-64.csv").write_text("progress;grad_sqr;grad_var\n400;1;1\n1.000;1;1\n")
    assert "validation-64.csv: on line 3, progress is `1.000`: it may mean 1000 or 1:" in simulate(JOBS, fails=True)


def test_a_spreadsheets_error_value_is_not_taken_for_a_comment(simulate, tmp_path):
    assert simulate(f"{JOBS}#c,0,toy,1,64\n") == simulate(JOBS)
    (tmp_path / "profiles/toy/validation-64.csv").write_text("progress,grad_sqr,grad_var\n400,1,1\n#DIV/0!,1,1\n")
    assert "on line 3, progress is `#DIV/0!`" in simulate(JOBS, fails=True)


def test_names_stay_text_in_the_picture(simulate, tmp_path):
    simulate(f"{HEADER}<script>&\x01,0,toy,1,64\n", "--svg", tmp_path / "out.svg")
    titles = ElementTree.parse(tmp_path / "out.svg").iterfind(".//{*}path/{*}title")
    assert [title.text.partition(":")[0] for title in titles] == ["<script>& "]


def test_the_example_runs_with_no_files_and_states_its_cluster():
    def mean(policy):
        return json.loads(flexor("simulate", "--json", "--policy", policy).stdout)["mean_completion_s"]

    assert "on 16 nodes of 4 GPUs\na start or a resize costs 2 s" in flexor("simulate").stdout
    assert mean("flexor") < mean("tiresias") <= mean("fifo")
