"""The verbs against a fake API server, for what is rare on a real cluster: an expired watch, or a silent node."""

import json
import queue
import re
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import manifest, wait_for
from harness.browser import render, tab, text_of
from harness.processes import Process

TIME = "2026-01-01T00:00:00Z"


class Api(ThreadingHTTPServer):
    """Stands in for the API server, with one job of three pods. `log` gives the lines of a pod's log."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.jobs = [manifest(["python", "train.py"]) | {"status": {"phase": "Running"}}]
        self.jobs[0]["metadata"]["namespace"] = "default"
        self.pods = [self._pod(f"job-edljob-worker-{number}") for number in range(3)]
        self.log_queries = []
        self.events = queue.Queue()
        self.is_watched = threading.Event()
        self.is_closed = threading.Event()

    @staticmethod
    def _pod(name):
        main = {"name": "main", "image": "app", "imageID": "", "ready": True, "restartCount": 0}
        status = {"containerStatuses": [{**main, "state": {"running": {}}}]}
        return {"metadata": {"name": name}, "spec": {"containers": [{"name": "main"}]}, "status": status}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        api = self.server
        *_, parent, last = url.path.split("/")
        if "watch=true" in url.query:
            api.is_watched.set()
            body = json.dumps(api.events.get()) + "\n"
        elif last == "log":
            api.log_queries.append(url.query)
            body = "".join(f"{TIME} {line}\n" for line in api.log(parent))
        elif last == "job":
            body = json.dumps(api.jobs[0])
        else:
            body = json.dumps({"metadata": {"resourceVersion": "1"}, "items": api.pods if last == "pods" else api.jobs})
        if not api.is_closed.is_set():
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

    def do_PATCH(self):
        """Takes annotations, and answers a request to persist as the operator would."""
        api = self.server
        annotations = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["metadata"]["annotations"]
        api.jobs[0]["metadata"]["annotations"] = annotations
        if request := annotations.get("elastic.iml.github.io/persist"):
            api.jobs[0]["status"]["lastPersist"] = {"request": request, **api.persisted}
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    with Api() as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        yield api
        api.is_closed.set()
        api.events.put(None)
        api.shutdown()


@pytest.fixture
def start(api, trail, started):
    config = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{api.server_port}"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
    }
    (trail.folder / "config").write_text(json.dumps(config))
    direct = dict.fromkeys(["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"], "")

    def start(*arguments):
        started.append(Process(trail, arguments[0], [*arguments, "--kubeconfig=config"], direct))
        return started[-1]

    return start


@pytest.mark.parametrize(("command", "words"), [("list", r"job +Deleted"), ("status job", "the job was deleted")])
def test_a_watch_that_has_expired_still_tells_of_a_deletion(api, start, command, words):
    watch = start(*command.split(), "--watch")
    wait_for(api.is_watched.is_set, "the watch")
    api.jobs.clear()
    api.events.put({"type": "ERROR", "object": {"status": "Failure", "reason": "Expired", "message": "", "code": 410}})
    wait_for(lambda: re.search(words, watch.log), words, 30)


@pytest.mark.parametrize("flags", [[], ["--follow"]], ids=["once", "follow"])
def test_no_pods_log_waits_for_anothers_to_open(api, start, flags):
    all_have_asked = threading.Barrier(len(api.pods))
    api.log = lambda pod: (all_have_asked.wait(60), ["hello"])[1]
    api.jobs[0]["status"]["phase"] = "Succeeded"
    logs = start("logs", "job", *flags)
    assert logs.code() == 0 and sorted(logs.log.splitlines()) == [f"[worker-{it}] hello" for it in range(3)]


def test_the_log_of_a_pod_that_is_being_deleted_is_not_opened_again_and_again(api, start):
    asked = []
    api.log = lambda pod: asked.append(pod[-1]) or []
    api.pods[0]["metadata"]["deletionTimestamp"] = TIME
    start("logs", "job", "--follow")
    wait_for(lambda: asked.count("1") >= 3, "a log that was cut to be opened again")
    assert asked.count("0") == 1


def test_a_log_that_has_shown_nothing_is_asked_for_with_its_tail_again(api, start):
    api.log = lambda pod: []
    start("logs", "job", "--follow", "--tail=10", "--pod=worker-0")
    wait_for(lambda: len(api.log_queries) >= 2, "the log to be opened again")
    assert all("tailLines=10" in query for query in api.log_queries)


def test_a_log_stays_text_on_the_dashboard(api, start):
    line = "</pre><img src=x onerror=\"document.title='run'\">"
    api.log = lambda pod: [line]
    dashboard = start("dashboard")
    address = wait_for(lambda: re.search(r"http://\S+", dashboard.log), "its address")[0]
    page = render(f"{address}#default/job")
    assert f"[worker-2] {line}" in text_of(page) and "<img" not in page


def test_the_dashboard_shows_a_job_before_its_log_has_come(api, start):
    answers = threading.Event()
    api.log = lambda pod: answers.wait() and ["at last"]
    dashboard = start("dashboard")
    address = wait_for(lambda: re.search(r"http://\S+", dashboard.log), "its address")[0]
    with tab(f"{address}#default/job") as text:
        wait_for(lambda: re.search(r"job Running .* Incidents None.* Log Reading the log", text()), "the page")
        answers.set()
        wait_for(lambda: "[worker-2] at last" in text(), "the log")


@pytest.mark.parametrize(
    ("answer", "code", "words"),
    [
        ({"step": 7}, 0, "step 7 of job is in storage"),
        ({"error": "no pod holds a snapshot"}, 1, "cannot persist job: no pod holds a snapshot"),
        ({"request": "an earlier one", "step": 3}, 1, "was not met in 1s"),
    ],
    ids=["stored", "refused", "late"],
)
def test_persist_ends_with_the_answer_to_its_own_request(api, start, answer, code, words):
    api.persisted = answer
    persist = start("persist", "job", "--timeout=1s" if "request" in answer else "--timeout=2m")
    assert persist.code() == code and words in persist.log


def test_only_a_job_that_has_failed_is_retried(api, start):
    refused = start("retry", "job")
    assert refused.code() == 1 and "only a job that has failed" in refused.log
    api.jobs[0]["status"]["phase"] = "Failed"
    assert start("retry", "job").code() == 0 and "elastic.iml.github.io/retry" in api.jobs[0]["metadata"]["annotations"]
