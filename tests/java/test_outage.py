import subprocess

import numpy as np
import pytest

from headrace_infra.broker.server import LocalBroker, free_port
from headrace_infra.kafka import Cluster
from tests.support.java import Driver, JavaError
from tests.support.programs import program
from tests.support.publisher import StandIn

pytestmark = pytest.mark.long
SEEN = [1, 0, 0, 0]
LOGIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"


class SecuredBroker(LocalBroker):
    """It also listens with TLS and SASL."""

    def __init__(self, folder):
        super().__init__(folder / "kafka")
        self.keys, self.secured = folder / "keys.p12", f"127.0.0.1:{free_port()}"
        making = "-genkeypair -keyalg EC -dname CN=test -ext san=ip:127.0.0.1 -storepass password -keystore"
        subprocess.run([program("keytool"), *making.split(), self.keys], check=True, capture_output=True)

    def _properties(self):
        return super()._properties().replace("listeners=", f"listeners=SASL_SSL://{self.secured},") + (
            "listener.security.protocol.map=SASL_SSL:SASL_SSL,PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT\n"
            f"ssl.keystore.location={self.keys}\nssl.keystore.password=password\nsasl.enabled.mechanisms=PLAIN\n"
            f'listener.name.sasl_ssl.plain.sasl.jaas.config={LOGIN} user_agent="right";\n'
        )

    def client(self, password):
        return {
            "bootstrap.servers": self.secured,
            "security.protocol": "SASL_SSL",
            "ssl.truststore.location": str(self.keys),
            "ssl.truststore.password": "password",
            "sasl.mechanism": "PLAIN",
            "sasl.jaas.config": f'{LOGIN} username="agent" password="{password}";',
        }


def test_over_tls_and_sasl_it_acts_through_an_outage_and_then_delivers_every_step(java, tmp_path):
    with SecuredBroker(tmp_path) as broker, StandIn(Cluster(broker.bootstrap_servers)) as stand_in:
        stand_in.publish()
        with pytest.raises(JavaError, match="Invalid username or password"):
            java.join(stand_in, broker.client("wrong"), seconds=8)
        # Sends time out during the outage, so that messages are sent again by the agent itself.
        java.join(stand_in, broker.client("right") | {"delivery.timeout.ms": 1500, "request.timeout.ms": 1000})
        ids = java.play(episodes=50, steps=10, observation=SEEN)
        broker.stop()
        ids += java.play(episodes=2000, steps=10, observation=SEEN)
        with pytest.raises(JavaError, match="not yet acknowledged, and are kept"):
            java.flush(seconds=3)
        broker.start()
        java.flush()
        steps = stand_in.steps()
        assert steps["episode"].tolist() == np.repeat(ids, 10).tolist()
        assert java.state()["delivery"] == {"acknowledged": len(steps), "waiting": 0, "lost": 0}
        java.until_version(stand_in.publish().version)


def test_a_jvm_that_is_told_to_stop_sends_its_steps_and_can_act_in_its_shutdown_hooks(build, stand_in, tmp_path):
    stand_in.publish()
    with Driver(build, tmp_path / "driver.log") as java:
        java.join(stand_in)
        java.play_at_exit(episodes=500, steps=10, observation=SEEN)
        java.play(episodes=100, steps=10, observation=SEEN)
        java.process.terminate()
        assert java.process.wait(60) == 143, java.log
    assert len(stand_in.steps()) == 6000


def test_a_jvm_stops_cleanly_while_versions_are_loading(build, stand_in, tmp_path):
    for number in range(8):
        stand_in.publish()
        with Driver(build, tmp_path / f"{number}.log") as java:
            java.join(stand_in)
            java.play_at_exit(episodes=100, steps=10, observation=SEEN)
            java.until_version(stand_in.publish().version)
            java.process.terminate()
            while java.process.poll() is None:
                stand_in.publish()
            assert (java.process.returncode, java.log) == (143, "")


def test_a_pacer_with_no_learner_gives_up_and_says_so(java, stand_in):
    stand_in.publish()
    java.join(stand_in)
    with pytest.raises(JavaError, match="asked for no steps in 500 ms: it has not reported"):
        java.pace(seconds=0.5)
