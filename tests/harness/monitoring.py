"""A real Prometheus, with the chart's alerts."""

import json
import math
import subprocess
import threading
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

from . import ROOT, wait_for
from .processes import free_port


class Prometheus:
    """It scrapes the leader through a relay on loopback, since pods may be out of this machine's reach.

    With `at_once`, alerts fire without waiting out their `for`.
    """

    def __init__(self, operator, folder, at_once=False):
        switches = "--set=monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.dashboard=true"
        rendered = operator.helm("template", ROOT / "charts" / "flexor", switches, "--set=crds.install=false").stdout
        objects = {it["kind"]: it for it in yaml.safe_load_all(rendered) if it}
        monitor = objects["ServiceMonitor"]["spec"]
        service = objects["Service"]
        assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
        dashboard = json.loads(objects["ConfigMap"]["data"]["flexor.json"])
        self.panels = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        leader = operator.leader()

        class Relay(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Type", "text/plain; version=0.0.4")
                self.end_headers()
                self.wfile.write(operator.fetch(leader, "/metrics").encode())

            def log_message(self, *_):
                pass

        self._relay = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
        self._address = f"127.0.0.1:{free_port()}"
        threading.Thread(target=self._relay.serve_forever, daemon=True).start()
        scrape = {"job_name": "flexor", "static_configs": [{"targets": [f"127.0.0.1:{self._relay.server_port}"]}]}
        pace = {"scrape_interval": "3s", "evaluation_interval": "1s"}
        config = {"global": pace, "rule_files": ["alerts.yaml"], "scrape_configs": [scrape]}
        alerts = objects["PrometheusRule"]["spec"]
        if at_once:
            for rule in alerts["groups"][0]["rules"]:
                rule.pop("for", None)
        (folder / "alerts.yaml").write_text(yaml.safe_dump(alerts))
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        command = [ROOT / "scripts" / "tool.sh", "prometheus", f"--web.listen-address={self._address}"]
        self._process = subprocess.Popen([*command, "--log.level=warn"], cwd=folder)

    def get(self, path, **parameters):
        def ask():
            assert self._process.poll() is None, "Prometheus has exited"
            url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
            try:
                return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url))
            except OSError as error:
                assert getattr(error, "code", 503) == 503, error.read()

        return wait_for(ask, "Prometheus", 300)["data"]

    def values(self, query):
        values = (float(series["value"][1]) for series in self.get("query", query=query)["result"])
        return [value for value in values if math.isfinite(value)]

    def close(self):
        self._process.terminate()
        self._process.wait()
        self._relay.shutdown()
