"""`status` and `explain`."""

import asyncio
import contextlib
import dataclasses

import click
import msgspec
from rich.live import Live
from rich.text import Text

from api import Client, Forbidden, MalformedObject, Resource, Sandbox
from api.client.apply import discover
from api.client.nesting import split_below
from api.clock import utc_now
from api.model import Json
from api.sandboxes.names import OUR_GROUP
from api.selectors import EVERYTHING, Selector
from informers import InformerFactory, Scope
from sandboxctl.connection import Target, cluster_command, names_of
from sandboxctl.diagnosis import Diagnosis, diagnose
from sandboxctl.options import selector_option
from sandboxctl.output import emit, output_option, printable
from sandboxctl.overview import BACKGROUND_KINDS, KINDS, chosen_by, overview, wide_console
from sandboxctl.resolve import NICKNAMES, in_charge_of, resolve

_REDRAW_SECONDS = 0.25
_DEEPEST = 100


@cluster_command()
@click.option("-A", "--all-namespaces", is_flag=True, help="Show every namespace.")
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date until interrupted.")
@selector_option
@output_option
async def status(
    target: Target, all_namespaces: bool, watch: bool, selector: Selector | None, output: str | None
) -> None:
    """Show pools, claims, sandboxes and snapshots, and where idleness has taken them."""
    if watch and output:
        raise click.UsageError(
            "--watch prints tables; for a stream of objects use `kubectl get -w`."
        )
    async with target.connect(Sandbox) as (client, own_namespace):
        namespace = None if all_namespaces else own_namespace
        items = await _list_all(client, namespace)
        listed = [(kind, item) for kind in items for item in items[kind]]
        if output and selector:
            decoded = [(obj, item) for kind, item in listed if (obj := _readable(kind, item))]
            uids = {obj.uid for obj in chosen_by(selector, [obj for obj, _ in decoded])}
            listed = [(type(obj), item) for obj, item in decoded if obj.uid in uids]
        if output:
            manifests = [_manifest(item) for kind, item in listed if kind in KINDS]
            emit({"apiVersion": "v1", "kind": "List", "items": manifests}, output)
        elif watch:
            await _follow(client, list(items), namespace, selector)
        else:
            objects = [obj for kind, item in listed if (obj := _readable(kind, item))]
            wide_console().print(overview(objects, namespace, utc_now(), selector))


@cluster_command()
@click.argument("name", shell_complete=names_of(*NICKNAMES))
@output_option
async def explain(target: Target, name: str, output: str | None) -> None:
    """Say what is wrong with a claim, sandbox, pool or template, and what to do.

    NAME is looked up in that order. To choose, write it as pool/NAME.
    """
    async with target.connect(Sandbox) as session:
        subject = await resolve(session, name, list(NICKNAMES))
        with contextlib.suppress(Forbidden):
            subject = await in_charge_of(session, subject)
        diagnosis = await diagnose(session.client, subject)
    if output:
        emit(dataclasses.asdict(diagnosis), output)
    else:
        _print_diagnosis(diagnosis)


async def _list_all(
    client: Client, namespace: str | None
) -> dict[type[Resource], list[msgspec.Raw]]:
    items = {}
    for kind in (*KINDS, *BACKGROUND_KINDS):
        served = await discover(client, kind.info.api_version)
        # Roles that were written for the four kinds still work.
        tolerated = [Forbidden] if kind.info.group == OUR_GROUP or kind in BACKGROUND_KINDS else []
        if any(info.plural == kind.info.plural for info in served):
            with contextlib.suppress(*tolerated):
                pages = client.pages(kind, namespace, EVERYTHING)
                items[kind] = [item async for page in pages for item in page.items or ()]
    return items


def _manifest(item: msgspec.Raw) -> Json:
    printable_part, too_deep = split_below(bytes(item), _DEEPEST)
    manifest: Json = msgspec.json.decode(printable_part)
    if too_deep:
        name = manifest["metadata"]["name"]
        click.echo(f"Cutting {name} off below {_DEEPEST} levels of nesting", err=True)
    manifest["metadata"].pop("managedFields", None)
    return manifest


def _readable(kind: type[Resource], item: msgspec.Raw) -> Resource | None:
    try:
        return kind.decode(item)
    except MalformedObject as error:
        name = msgspec.json.decode(split_below(bytes(item), 2)[0])["metadata"]["name"]
        click.echo(f"Skipping {name}: {error}", err=True)
        return None


async def _follow(
    client: Client, kinds: list[type[Resource]], namespace: str | None, selector: Selector | None
) -> None:
    factory, changed, console = InformerFactory(client), asyncio.Event(), wide_console()
    for kind in kinds:
        factory.informer(kind, Scope(namespace)).subscribe(lambda _: changed.set())
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(factory.run())
        await factory.wait_until_synced()
        live = Live(console=console, auto_refresh=False) if console.is_terminal else None
        with live or contextlib.nullcontext():
            while True:
                changed.clear()
                objects = [obj for informer in factory for obj in informer.store]
                view = overview(objects, namespace, utc_now(), selector)
                if live:
                    live.update(view, refresh=True)
                else:
                    console.print(view, "")
                    await changed.wait()
                await asyncio.sleep(_REDRAW_SECONDS)


def _print_diagnosis(diagnosis: Diagnosis) -> None:
    console, width = wide_console(), max(len(link.object) for link in diagnosis.chain)
    for link in diagnosis.chain:
        mark = ("ok ", "green") if link.healthy else ("!! ", "red")
        line = Text.assemble(
            mark, (printable(link.object).ljust(width), "bold"), "  ", printable(link.state)
        )
        console.print(line, soft_wrap=True)
        for warning in link.warnings:
            console.print(Text(" " * (width + 5) + printable(warning), "yellow"), soft_wrap=True)
    console.print(Text(f"\n{printable(diagnosis.advice) or 'Nothing is wrong.'}"), soft_wrap=True)
