"""The gateway on a real API server. Its origins and its sandboxes' addresses are on loopback."""

import asyncio
import base64
import contextlib
import ssl

import aiohttp
from aiohttp import web
from yarl import URL

from api import (
    ConfigMap,
    Credential,
    Egress,
    EgressRule,
    ObjectMeta,
    Secret,
    Service,
    ServicePort,
    ServiceSpec,
)
from api.sandboxes import names
from dataplane.egress.main import Gateway
from dataplane.egress.origins import OriginResolver
from dataplane.egress.settings import FLAGS, read_settings
from envtest.control_plane import free_ports
from envtest.pki import Authority
from tests.support import pod_of, policy, sandbox, under
from tests.support.sandboxd import Answer, until

GUARD_WARM_UP_SECONDS = 3
API, OTHER = "api.example.test", "other.example.test"
TOKEN = "real-t0ken/with+odd=signs"
PLACEHOLDER = "sandbox-placeholder-TOKEN"
BEARER = {"Authorization": f"Bearer {PLACEHOLDER}"}


class OnLoopback(OriginResolver):
    """In place of DNS and of the address rules, which would refuse loopback."""

    def __init__(self):
        self.asked = []

    async def addresses_of(self, target):
        self.asked.append(target.host)
        return ["127.0.0.1"]


def secret(name="api", value=TOKEN, labelled=True):
    labels = {names.CREDENTIAL: "true"} if labelled else {}
    stored = value if isinstance(value, bytes) else value.encode()
    return Secret(metadata=ObjectMeta(name=name, labels=labels), data={"token": stored})


class GatewayHarness:
    def __init__(self, env, stack, folder):
        self.env, self._stack = env, stack
        self.port, self.tls_port, self.plain_port, self.metrics_port = free_ports(4)
        self.addresses, self.requests = OnLoopback(), []
        self.handler = self.ok
        self._authority = Authority(folder / "origin")
        self._authority.issue("origin", "origin", hosts=[API, OTHER])
        self.origin_ca = self._authority.certificate("ca").read_text()
        self.origin_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.origin_tls.load_cert_chain(
            self._authority.certificate("origin"), self._authority.key("origin")
        )

    @classmethod
    @contextlib.asynccontextmanager
    async def set_up(cls, env, folder):
        async with env.node.hold(), contextlib.AsyncExitStack() as stack:
            harness = cls(env, stack, folder)
            spec = ServiceSpec(ports=(ServicePort(port=3128),))
            await env.create(Service(metadata=ObjectMeta(name="sandbox-egress"), spec=spec))
            await harness._serve_origins()
            yield harness

    def rule(self, name="all", host=API, **more):
        return EgressRule(
            name=name, hosts=(host,), **{"ports": (self.tls_port, self.plain_port), **more}
        )

    def credential(self, **more):
        source = {} if more.get("from_claim") else {"secret": "api"}
        return Credential(
            **{"variable": "TOKEN", "hosts": (API,), "port": self.tls_port, **source, **more}
        )

    async def start(self, *rules, flags=(), **egress):
        """The gateway, a policy `tight`, and a sandbox `box` under it at 127.0.0.2."""
        self.server = await self.start_gateway(self.port, *flags)
        spec = Egress(rules=rules, **{"ca_bundle": self.origin_ca, **egress})
        self.policy = await self.env.create(policy(egress=spec))
        self.pod = await self.running(await self.env.create(sandbox(meta=under())), "127.0.0.2")
        if spec.credentials:
            await until(lambda: self.server._secrets.is_readable(self.env.namespace))
        self.bundle = (await self.env.find(ConfigMap, "sandbox-egress")).data["ca.crt"]

    async def start_with_a_credential(self, *rules, **credential):
        await self.env.create(secret())
        await self.start(*rules or [self.rule()], credentials=(self.credential(**credential),))

    async def start_gateway(self, port, *flags):
        metrics = f"127.0.0.1:{self.metrics_port}" if port == self.port else 0
        given = [
            f"--kubeconfig={self.env.proxy.kubeconfig}",
            f"--namespace={self.env.namespace}",
            f"--bind-address=127.0.0.1:{port}",
            f"--metrics-bind-address={metrics}",
            *("--health-probe-bind-address=0", "--shutdown-delay=0", "--drain-timeout=0", *flags),
        ]
        gateway = Gateway(read_settings(FLAGS.parse(given).given), self.addresses)
        running = asyncio.create_task(gateway.run())

        async def stop():
            gateway.stop()
            await running

        self._stack.push_async_callback(stop)
        accepting = asyncio.create_task(gateway.accepting.wait())
        await asyncio.wait([running, accepting], return_when="FIRST_COMPLETED")
        assert accepting.done(), running.result()
        return gateway

    async def running(self, box, address):
        pod = await self.env.until(
            await pod_of(self.env, box), lambda p: not p.spec.scheduling_gates
        )
        return await self.env.node.make_ready(pod, address=address)

    async def edit(self, **egress):
        await self.env.patch(self.policy, {"spec": {"egress": egress}})

    def url(self, path="/", host=API, scheme="https"):
        port = self.tls_port if scheme == "https" else self.plain_port
        return URL(f"{scheme}://{host}:{port}{path}", encoded=True)

    def login(self, pod=None):
        pod = pod or self.pod
        return f"{pod.namespace}.{pod.name}", pod.uid

    def session(self, pod=None, address=None, trusting=None):
        """As the sandbox. By default it trusts only the gateway's own authority."""
        own = trusting or self.bundle[: self.bundle.index("-----END")] + "-----END CERTIFICATE-----"
        tls = ssl.create_default_context(cadata=own)
        tls.verify_flags |= ssl.VERIFY_X509_STRICT
        source = address or (pod or self.pod).status.pod_ips[0].ip
        user, password = self.login(pod)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, local_addr=(source, 0)),
            proxy=f"http://{user}:{password}@127.0.0.1:{self.port}",
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(total=20),
        )

    async def send(self, method="GET", url=None, *, caller=None, **options):
        """A refused CONNECT is returned as a response too, with its phrase as the body."""
        async with self.session(**caller or {}) as session:
            try:
                async with session.request(
                    method, url or self.url(), allow_redirects=False, **options
                ) as got:
                    return Answer(got.status, got.headers, await got.read())
            except aiohttp.ClientHttpProxyError as refused:
                return Answer(refused.status, refused.headers, refused.message.encode())

    @contextlib.asynccontextmanager
    async def raw(self, first_line, *headers, body=""):
        """A connection on which the sandbox has logged in and sent this."""
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", self.port, local_addr=("127.0.0.2", 0)
        )
        login = base64.b64encode(":".join(self.login()).encode()).decode()
        writer.write(
            "\r\n".join(
                [first_line, f"Proxy-Authorization: Basic {login}", *headers, "", body]
            ).encode()
        )
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    async def ok(self, request):
        return web.Response(text=f"ok {len(await request.read())}")

    async def _serve_origins(self):
        async def handle(request):
            self.requests.append(request)
            return await self.handler(request)

        server = web.Server(handle, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", self.tls_port, ssl_context=self.origin_tls).start()
        await web.TCPSite(runner, "127.0.0.1", self.plain_port).start()


def refused_as(answer):
    return answer.status, answer.headers.get("X-Sandbox-Egress-Error")
