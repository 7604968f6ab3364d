"""Brokers as production has them: with TLS, SCRAM and ACLs, or three together."""

import re
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trustme
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives import serialization

from headrace_infra.broker.server import LocalBroker, free_port, new_cluster_id
from headrace_infra.kafka import Cluster

ROLES = ("agent", "learner", "joiner", "operator", "read-only")
SECRET = "s3cr3t"
_RESOURCES = {
    "topic": ResourceType.TOPIC,
    "group": ResourceType.GROUP,
    "transactional id": ResourceType.TRANSACTIONAL_ID,
}


def password_of(user):
    return f"{SECRET} of {user}"


def _free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    return list(ports)


def documented_acls(name):
    """The table in docs/kafka.md, as (user, resource, name, operation)."""
    page = (Path(__file__).parents[2] / "docs" / "kafka.md").read_text(encoding="utf-8")
    return [
        (role, resource, target.strip("`").replace("<name>", name), operation)
        for roles, resource, targets, operations in re.findall(
            rf"(?m)^\| (.*) \| ({'|'.join(_RESOURCES)}) \| (.*) \| (.*) \|$", page
        )
        for role in roles.split(", ")
        for target in targets.split(", ")
        for operation in operations.split(", ")
    ]


class SecuredBroker(LocalBroker):
    """Users sign in at `address`, and may do only what is granted. At `bootstrap_servers` is the administrator."""

    def __init__(self, folder):
        plain, secured, controller = _free_ports(3)
        self.address, self.ca = f"127.0.0.1:{secured}", folder / "ca.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        issued = authority.issue_cert("127.0.0.1")
        key = _pkcs8(issued.private_key_pem.bytes())
        (folder / "broker.pem").write_bytes(key + issued.cert_chain_pems[0].bytes())
        properties = {
            "listeners": f"PLAINTEXT://127.0.0.1:{plain},SASL_SSL://{self.address},CONTROLLER://127.0.0.1:{controller}",
            "controller.quorum.voters": f"1@127.0.0.1:{controller}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": folder / "broker.pem",
            "sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
            ),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
        }
        super().__init__(folder / "kafka", plain, properties)

    def add_users(self, *users):
        admin, info = Cluster(self.bootstrap_servers).admin(), ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
        changes = [UserScramCredentialUpsertion(user, info, password_of(user).encode()) for user in users]
        for done in admin.alter_user_scram_credentials(changes).values():
            done.result(30)

    def grant(self, acls):
        bindings = {
            AclBinding(
                _RESOURCES[resource],
                name.removesuffix("*"),
                ResourcePatternType.PREFIXED if name.endswith("*") else ResourcePatternType.LITERAL,
                f"User:{user}",
                "*",
                AclOperation[re.sub(r"\B([A-Z])", r"_\1", operation).upper()],
                AclPermissionType.ALLOW,
            )
            for user, resource, name, operation in acls
        }
        admin = Cluster(self.bootstrap_servers).admin()
        for done in admin.create_acls(list(bindings)).values():
            done.result(30)

    def client(self, user):
        """For the SDK."""
        return {
            "security.protocol": "sasl_ssl",
            "sasl.mechanism": "SCRAM-SHA-512",
            "sasl.username": user,
            "sasl.password": password_of(user),
            "ssl.ca.location": str(self.ca),
        }

    def section(self, user):
        """For a settings file."""
        signing_in = {"sasl_username": user, "sasl_password": password_of(user)}
        return {"bootstrap_servers": self.address, "ssl_ca_location": str(self.ca), **signing_in}


def _pkcs8(pem):
    """The only form of key that Kafka reads."""
    key = serialization.load_pem_private_key(pem, None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(*form)


@contextmanager
def three_brokers(folder):
    """Gives them by node id. Each is a controller too."""
    ports, cluster_id = _free_ports(6), new_cluster_id()
    shared = {
        "controller.quorum.voters": ",".join(f"{node}@127.0.0.1:{ports[3 + node]}" for node in range(3)),
        "offsets.topic.replication.factor": 3,
        "transaction.state.log.replication.factor": 3,
        "transaction.state.log.min.isr": 2,
    }
    brokers = {}
    with ExitStack() as stack:
        for node in range(3):
            listeners = f"PLAINTEXT://127.0.0.1:{ports[node]},CONTROLLER://127.0.0.1:{ports[3 + node]}"
            properties = shared | {"node.id": node, "listeners": listeners}
            brokers[node] = broker = LocalBroker(folder / f"kafka-{node}", ports[node], properties, cluster_id)
            broker.start(wait=False)
            stack.callback(broker.stop)
            # The last to stop would wait in vain for a quorum to let it go.
            stack.callback(lambda broker=broker: broker.child.stop(0))
        for broker in brokers.values():
            broker.await_answer()
        yield brokers
