"""Real TensorFlow, in an environment that has neither PyTorch nor Flexor."""

import codecs
import json
import os
import re
import signal
import subprocess

import psutil
from harness import FLEXOR, ROOT, condition, manifest, reasons, wait_for
from harness.servers import TENSORFLOW, deepfm, result_in, with_servers

#: So that two jobs share two cores.
PATIENT = {"heartbeatTimeout": "10s"}


def python(source, folder):
    path = os.pathsep.join([str(ROOT / "python"), str(ROOT / "examples" / "deepfm")])
    env = {**os.environ, "PYTHONPATH": path, "FLEXOR_EXECUTABLE": FLEXOR}
    result = subprocess.run([TENSORFLOW, "-c", source], capture_output=True, text=True, env=env, cwd=folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def corrupt(path, line):
    lines = path.read_text().split("\n")
    lines[line - 1] = lines[line - 1].replace("\t", ",")
    path.write_text("\n".join(lines))


def test_deepfm_trains_on_past_a_frozen_worker_and_skips_the_shard_of_a_bad_line(local, trail):
    arguments = deepfm(trail.folder, "--epochs=4", "--shard-size=1000", "--save-seconds=1", "--skip-poisoned")
    corrupt(trail.folder / "train.tsv", 12_345)
    job = local(with_servers(manifest([TENSORFLOW, *arguments], replicas=2, spec=PATIENT)))
    wait_for(lambda: "saved as" in job.log, "a checkpoint")
    [frozen] = psutil.Process(job.pods["job-edljob-worker-2"]).children()
    frozen.send_signal(signal.SIGSTOP)

    assert job.wait(400) == 0
    assert reasons(job.status) == ["WorkerHung"] and job.status["round"] == 1, job.status["incidents"]
    result = result_in(job.log)
    assert result["skipped"] == 1000 and result["auc"] > 0.68
    assert "skipping a shard: records 12000 to 12999" in job.log


def test_a_second_server_takes_its_share_with_only_the_chief_restarted(local, trail):
    arguments = deepfm(trail.folder, "--epochs=4", "--shard-size=1000", "--save-seconds=1")
    job = local(with_servers(manifest([TENSORFLOW, *arguments], spec=PATIENT)))
    wait_for(lambda: "saved as" in job.log, "a checkpoint")
    job.manifest["spec"]["replicaSpecs"]["ps"]["replicas"] = 2
    job.save()

    assert job.wait(400) == 0 and reasons(job.status) == [] and "resumed from" in job.log
    assert re.findall(r"starting (\w+ \d)", job.log)[3:] == ["ps 1", "chief 0"]
    assert list((trail.folder / "checkpoints").glob("*-of-00003")), "each server writes a file, and the chief"
    assert result_in(job.log)["skipped"] == 0


def test_a_bad_line_ends_the_job_with_its_line_number(local, trail):
    arguments = deepfm(trail.folder, records=9000)
    corrupt(trail.folder / "train.tsv", 5000)
    job = local(with_servers(manifest([TENSORFLOW, *arguments], spec=PATIENT)))
    assert job.wait(400) == 1 and job.status["round"] == 1
    message = condition(job.status, "Failed")["message"]
    assert "records 4096 to 8191 have failed 3 times" in message and "train.tsv, line 5000: expected a label" in message


def test_a_shard_that_crashes_the_workers_of_a_cluster_coordinator_is_named(local, script):
    source = """
        import flexor, tensorflow as tf
        from flexor.shards.tensorflow import dispatch

        cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if cluster.task_type != "chief":
            tf.distribute.Server(cluster.cluster_spec(), cluster.task_type, cluster.task_id, protocol="grpc").join()
        coordinator = tf.distribute.coordinator.ClusterCoordinator(tf.distribute.ParameterServerStrategy(cluster))

        def train(start, stop):
            if start == 30:
                with tf.control_dependencies([tf.raw_ops.Abort()]):
                    tf.print("an op that nothing needs is pruned")

        for shard, _ in dispatch(coordinator, flexor.Shards(100, 10, attempts=2), train):
            print("trained", shard.start)
    """
    job = local(with_servers(manifest([TENSORFLOW, script(source)], spec=PATIENT)))
    assert job.wait(400) == 1 and "trained 20" in job.log and "trained 30" not in job.log
    assert "records 30 to 39 have failed 2 times" in condition(job.status, "Failed")["message"]


def test_a_tf_data_pipeline_finishes_a_shard_only_once_its_batches_are_used(tmp_path):
    source = """if True:
        import importlib.util, json, flexor
        from flexor.shards.tensorflow import batches
        assert importlib.util.find_spec("torch") is None
        shards = flexor.Shards(10, 6, epochs=2, shuffle=True)
        pipeline = batches(shards, lambda indices: indices.map(lambda it: -it).batch(4).prefetch(9))
        print(json.dumps([(shards.progress().finished, (-batch).numpy().tolist()) for batch in pipeline]))
    """
    seen = python(source, tmp_path)
    records = [record for _, batch in seen for record in batch]
    assert sorted(records[:10]) == sorted(records[10:]) == list(range(10)) and records[:10] != records[10:]
    for finished, sizes in enumerate([len(batch) for at, batch in seen if at == it] for it in range(4)):
        assert sizes in ([4, 2], [4]), finished


def test_a_file_of_clicks_reads_the_same_however_it_was_saved(tmp_path):
    deepfm(tmp_path, records=512)
    clean = (tmp_path / "train.tsv").read_bytes()
    forms = [
        clean,
        codecs.BOM_UTF8 + clean.replace(b"\n", b"\r\n"),
        clean[:-1],
        clean.replace(b"\n", b" \n") + b" \n\n",
    ]
    for number, content in enumerate(forms):
        (tmp_path / str(number)).write_bytes(content)
    source = """if True:
        import criteo, json, pathlib, tensorflow as tf
        def lines(file):
            for start in range(0, file.lines, 200):
                place = tf.constant(file.locate(start, min(start + 200, file.lines)), tf.int64)
                yield from zip(*(part.numpy().tolist() for part in file.read(*tf.unstack(place))))
        print(json.dumps([list(map(repr, lines(criteo.File(pathlib.Path(name))))) for name in "0123"]))
    """
    first, *others = python(source, tmp_path)
    assert len(set(first)) == 512 and others == [first] * 3
    assert repr(clean.splitlines()[-1].split(b"\t")[14:]) in first[-1]
