"""A parameter-server job in small. The server counts how often each record is trained on, and the chief saves that.

As in TensorFlow, a new server has no variables until a chief loads them, and the chief fails without its server.
"""

import argparse
import collections
import contextlib
import json
import os
import signal
import socket
import threading
import time

import flexor
import trail

parser = argparse.ArgumentParser()
parser.add_argument("--poison", type=int, default=-1, help="the record that kills a worker")
parser.add_argument("--skip-poisoned", action="store_true")
parser.add_argument("--server-seconds", type=float, default=0.0, help="that the server computes for each shard")
args = parser.parse_args()

config = json.loads(os.environ["TF_CONFIG"])
role = config["task"]["type"]
index = config["task"]["index"]
SAVED = trail.FOLDER / "saved.json"
SHARD = 10


def address(role, index=0):
    host, _, port = config["cluster"][role][index].rpartition(":")
    return host, int(port)


def call(**request):
    with socket.create_connection(address("ps"), 5) as server:
        server.sendall(json.dumps(request).encode() + b"\n")
        if not (reply := server.makefile().readline()):
            raise ConnectionError("the server has no variables")
        return json.loads(reply)


def insist(**request):
    while True:
        with contextlib.suppress(OSError):
            return call(**request)
        time.sleep(0.1)


def listen():
    listener = socket.create_server((os.environ["POD_IP"], address(role, index)[1]))
    counts = None
    while not trail.take("deadlock"):
        with contextlib.suppress(OSError), listener.accept()[0] as caller:
            if not (line := caller.makefile("rb").readline()).startswith(b"{"):
                caller.sendall(b"?")
                continue
            request = json.loads(line)
            counts = collections.Counter(request["load"]) if "load" in request else counts
            if counts is not None:
                counts.update(map(str, request.get("train", ())))
                busy_until = time.process_time() + args.server_seconds * ("train" in request)
                while time.process_time() < busy_until:
                    pass
                caller.sendall(json.dumps(counts if "read" in request else {}).encode() + b"\n")
        if trail.take("feast"):
            trail.record("fed", size=len(bytearray(b"x") * (300 << 20)))
    is_stuck.set()
    threading.Event().wait()


def open_shards():
    return flexor.Shards(10 * SHARD, SHARD, shuffle=True, growing=True, skip_poisoned=args.skip_poisoned)


def work():
    shards = open_shards()
    for shard in shards:
        if args.poison in shards.records(shard):
            os.kill(os.getpid(), signal.SIGABRT)
        if is_stuck.is_set():
            threading.Event().wait()
        time.sleep(0.1)
        insist(train=shards.records(shard))
        trail.record("shard", start=shard.start)


def direct():
    saved = json.loads(SAVED.read_text()) if SAVED.exists() else {"counts": {}}
    time.sleep(0.5)  # As imports would take, while the workers of the last round are there already.
    insist(load=saved["counts"])
    shards = open_shards()
    is_stopping = threading.Event()
    if "shards" in saved:
        shards.load_state_dict(saved["shards"])
    signal.signal(signal.SIGTERM, lambda *_: is_stopping.set())
    trail.record("directing", workers=len(config["cluster"]["worker"]))
    while True:
        is_last = is_stopping.is_set()
        progress = shards.progress()
        size = shards.state_dict()["position"]["size"]
        with contextlib.suppress(flexor.shards.ShardError):
            if trail.is_told_to_finish():
                shards.grow(size, final=True)
            else:
                shards.grow(SHARD * (progress.finished + progress.skipped + 40))
        if trail.take("crash"):
            raise RuntimeError("planted")
        saved = {"shards": shards.state_dict(), "counts": call(read=True)}
        SAVED.with_suffix(".new").write_text(json.dumps(saved))
        SAVED.with_suffix(".new").replace(SAVED)
        if progress.is_over:
            return trail.record("done", missing=[it for it in range(size) if str(it) not in saved["counts"]], size=size)
        if is_last:
            return trail.record("saved_to_stop")
        is_stopping.wait(0.3)


trail.record("start", role=role, index=index, cluster=config["cluster"])
is_stuck = threading.Event()
if role == "chief":
    direct()
elif role == "worker":
    threading.Thread(target=listen, daemon=True).start()
    work()
else:
    listen()
