"""The manifests as kustomize renders them, run without a cluster."""

import base64
import json
import os
import shutil
import subprocess
import time

import httpx
import kubernetes_validate
import pytest
import yaml

from headrace_learner.settings_file import load_settings
from tests.support import images
from tests.support.containers import Container, Site, metric, status_of
from tests.support.programs import program

MANIFESTS = images.ROOT / "infra" / "kubernetes"
OVERLAYS = sorted(folder.name for folder in MANIFESTS.iterdir())
CONFIG, TOKEN = "/etc/headrace/headrace.toml", "a-token-for-this-test-alone"
# For each rank, beside replay.memory_mb: 600 MB of imports, a validation's process, and CUDA's share of the host.
OVERHEAD_MB = 3072


def rendered(folder):
    result = subprocess.run([program("kustomize"), "build", folder], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return list(yaml.safe_load_all(result.stdout))


def own_overlay(folder, base, **secrets):
    """What docs/deploying.md has a user write."""
    folder.mkdir(exist_ok=True)
    secrets = {"serve-token": f"token={TOKEN}"} | secrets
    generated = [{"name": f"headrace-{name}", "literals": [literal]} for name, literal in secrets.items()]
    overlay = {"resources": [os.path.relpath(MANIFESTS / base, folder)], "secretGenerator": generated}
    if (folder / "headrace.toml").exists():
        overlay["configMapGenerator"] = [
            {"name": "headrace-settings", "behavior": "replace", "files": ["headrace.toml"]}
        ]
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    return rendered(folder)


def workloads(objects):
    found = (one for one in objects if one["kind"] in ("Deployment", "StatefulSet"))
    return {one["metadata"]["name"].removeprefix("headrace-"): one for one in found}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_manifests_are_valid_and_every_pod_is_confined_bounded_and_probed(overlay):
    objects = rendered(MANIFESTS / overlay)
    for one in objects:
        kubernetes_validate.validate(one, "1.34", strict=True)
    templates = {name: one["spec"]["template"] for name, one in workloads(objects).items()}
    assert templates.keys() == {"learner", "agent", "joiner", "serve"}
    for template in templates.values():
        pod, [container] = template["spec"], template["spec"]["containers"]
        assert pod["securityContext"]["runAsUser"] == images.described("agent").uid
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert {"startupProbe", "livenessProbe", "readinessProbe"} <= container.keys()
        assert all({"cpu", "memory"} <= container["resources"][kind].keys() for kind in ("requests", "limits"))
    for service in (one for one in objects if one["kind"] == "Service"):
        template = templates[service["metadata"]["name"].removeprefix("headrace-")]
        assert service["spec"]["selector"] == template["metadata"]["labels"]
        assert service["spec"]["ports"][0]["targetPort"] == template["spec"]["containers"][0]["ports"][0]["name"]


def test_the_validator_can_fail():
    learner = workloads(rendered(MANIFESTS / "base"))["learner"]
    learner["spec"]["template"]["spec"]["terminationGraceSeconds"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(learner, "1.34", strict=True)


@pytest.mark.parametrize(("overlay", "gpus"), [("cpu", None), ("base", 1), ("two-gpus", 2)])
def test_the_learner_has_its_gpus_and_room_for_the_default_replay_memory(overlay, gpus):
    pod = workloads(rendered(MANIFESTS / overlay))["learner"]["spec"]["template"]["spec"]
    replay = load_settings(MANIFESTS / "base" / "headrace.toml").replay
    assert "memory_mb" not in replay.model_fields_set
    for amounts in pod["containers"][0]["resources"].values():
        assert amounts.get("nvidia.com/gpu") == gpus
        assert int(amounts["memory"].removesuffix("Gi")) * 1024 >= (gpus or 1) * (replay.memory_mb + OVERHEAD_MB)


def test_only_the_metrics_of_a_pod_with_torchrun_can_be_reached():
    objects = rendered(MANIFESTS / "two-gpus")
    [policy] = (one["spec"] for one in objects if one["kind"] == "NetworkPolicy")

    assert (
        policy["podSelector"]["matchLabels"] == workloads(objects)["learner"]["spec"]["template"]["metadata"]["labels"]
    )
    assert policy["ingress"] == [{"ports": [{"port": "metrics"}]}]


def test_a_change_of_settings_replaces_every_pod_and_one_of_a_secret_those_that_read_it(tmp_path):
    def templates(password):
        found = workloads(own_overlay(tmp_path, "base", learner=f"HEADRACE_KAFKA__SASL_PASSWORD={password}"))
        return {name: one["spec"]["template"] for name, one in found.items()}

    shutil.copy(MANIFESTS / "base" / "headrace.toml", tmp_path)
    first, rotated = templates("one"), templates("two")
    assert [name for name in first if first[name] != rotated[name]] == ["learner"]
    with (tmp_path / "headrace.toml").open("a") as file:
        file.write("[algorithm]\nlearning_rate = 3e-4\n")
    edited = templates("one")
    assert all(first[name] != edited[name] for name in first)


def test_the_variables_that_kubernetes_injects_for_services_change_no_setting(monkeypatch):
    """These manifests turn them off, but a user's own pod beside these Services has them."""
    before = load_settings(MANIFESTS / "base" / "headrace.toml")
    for service in ("HEADRACE", "HEADRACE_LEARNER", "HEADRACE_SERVE", "HEADRACE_KAFKA", "HEADRACE_METRICS"):
        for suffix in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT", "PORT_8000_TCP_ADDR"):
            monkeypatch.setenv(f"{service}_{suffix}", "tcp://127.0.0.1:8000")
    assert load_settings(MANIFESTS / "base" / "headrace.toml") == before


class Pod:
    """Does for one replica what a kubelet would."""

    def __init__(self, site, objects, role, replica, by_name):
        workload, self._objects = workloads(objects)[role], objects
        self._site, self._pod, name = site, workload["spec"]["template"]["spec"], f"{role}-{replica}"
        [self._spec] = self._pod["containers"]
        image = by_name[self._spec["image"].partition(":")[0]]
        self.container = Container(site, name, image, self._spec["args"], self._environment())
        volumes = {volume["name"]: volume for volume in self._pod["volumes"]}
        volumes |= {claim["metadata"]["name"]: {} for claim in workload["spec"].get("volumeClaimTemplates", [])}
        for mount in self._spec["volumeMounts"]:
            volume, path = volumes[mount["name"]], mount["mountPath"]
            if source := volume.get("configMap"):
                self.container.mount_files(path, self._data("ConfigMap", source["name"]))
            elif source := volume.get("secret"):
                self.container.mount_files(path, self._data("Secret", source["secretName"], source.get("optional")))
            else:
                self.container.mount(path, site.volume(f"{name}-{mount['name']}"))
        self.container.start()

    def url(self, port):
        [number] = (entry["containerPort"] for entry in self._spec["ports"] if entry["name"] == port)
        return self._site.url(self.container.name, number)

    def await_probes(self):
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            url = self.url(self._spec[probe]["httpGet"]["port"]) + self._spec[probe]["httpGet"]["path"]
            self._site.until(lambda url=url: status_of(url) == 200 or time.sleep(0.2), f"{probe} at {url}")

    def delete(self):
        if hook := self._spec.get("lifecycle", {}).get("preStop"):
            assert self.container.exec(*hook["exec"]["command"]).returncode == 0
        return self.container.stop(self._pod["terminationGracePeriodSeconds"])

    def _environment(self):
        env = {}
        for source in self._spec["envFrom"]:
            env |= self._data("Secret", **source["secretRef"])
        for entry in self._spec["env"]:
            secret = entry.get("valueFrom", {}).get("secretKeyRef")
            env[entry["name"]] = self._data("Secret", secret["name"])[secret["key"]] if secret else entry["value"]
        return env

    def _data(self, kind, name, optional=False):
        found = [one["data"] for one in self._objects if (one["kind"], one["metadata"]["name"]) == (kind, name)]
        assert found or optional, f"there is no {kind} {name}"
        decode = (lambda value: base64.b64decode(value).decode()) if kind == "Secret" else str
        return {key: decode(value) for data in found for key, value in data.items()}


@pytest.mark.parametrize("overlay", ["base", pytest.param("two-gpus", marks=pytest.mark.long)])
def test_the_pods_run_as_written_and_the_loop_learns_serves_and_resumes(tmp_path, own_broker, agent_image, overlay):
    objects = own_overlay(tmp_path / "overlay", overlay, agent="HEADRACE_LOG_FORMAT=text")
    by_name = {"headrace-agent": agent_image, "headrace-learner": images.from_checkout("learner")}
    with Site(tmp_path, (), {"kafka:9092": own_broker.bootstrap_servers}) as site:
        # All at once, as `kubectl apply` starts them.
        pods = {role: Pod(site, objects, role, 0, by_name) for role in workloads(objects)}
        for pod in pods.values():
            pod.await_probes()
        learner, serve = pods["learner"].url("metrics"), pods["serve"].url("http")
        with httpx.Client(base_url=serve, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False) as client:
            body = {"id": "first", "observation": [0, 0, 0, 0]}
            assert client.post("/decide", json=body, headers={"Authorization": ""}).status_code == 401
            assert client.post("/decide", json=body).json()["action"] in (0, 1)
            assert client.post("/reward", json={"decision_id": "first", "reward": 1}).status_code == 202
        site.until(lambda: metric(learner, "return") > 150, "a return far above a random policy's 22")
        assert pods.pop("agent").delete() == 0
        assert " INFO running CartPole-v1" in (tmp_path / "agent-0.log").read_text()  # The format is from its Secret.
        assert pods.pop("serve").delete() == 0

        def status():
            return json.loads(pods["joiner"].container.exec("headrace", "status", CONFIG, "--json").stdout)

        site.until(lambda: status()["joined"].get("transitions") == 1, "the decision to be joined")
        code, stopped = pods["learner"].delete(), status()
        assert code == 0 or overlay == "two-gpus"  # Torchrun reports the signal, however its ranks end.
        assert (stopped["state"], stopped["joined"]["rewards"], stopped["alerts"]) == ("stopped", 1, [])
        Pod(site, objects, "learner", 0, by_name).await_probes()
        assert "resuming from checkpoint" in (tmp_path / "learner-0.log").read_text()
        assert metric(learner, "updates_total") >= stopped["updates"] > 0
        assert pods["joiner"].delete() == 0
