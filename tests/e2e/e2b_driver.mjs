// An agent's program, for E2B's SDKs on npm. It has only their variables.
import assert from "node:assert/strict";
import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { FileNotFoundError, Sandbox } from "e2b";

const box = await Sandbox.create({ envs: { A: "b" }, metadata: { by: "npm ü" } });
await box.files.write([{ path: "d/a.txt", data: "text" }, { path: "d/b", data: new Blob(["blob"]) }]);
assert.equal((await box.commands.run("cat d/*; echo $A")).stdout, "textblobb\n");
assert.deepEqual((await box.files.list("d")).map((each) => each.name), ["a.txt", "b"]);
await assert.rejects(box.files.read("absent"), FileNotFoundError);
await assert.rejects(box.commands.run("exit 3"), { exitCode: 3 });
const listed = await Sandbox.list({ query: { metadata: { by: "npm ü" } } }).nextItems();
assert.deepEqual(listed.map((each) => each.sandboxId), [box.sandboxId]);
const url = await box.downloadUrl("d/a.txt", { useSignatureExpiration: 60 });
assert.equal(await (await fetch(url)).text(), "text");

let seen;
const event = new Promise((resolve) => (seen = resolve));
const watch = await box.files.watchDir("d", seen);
const terminal = await box.pty.create({ cols: 50, rows: 5, onData() {} });
await box.pty.sendInput(terminal.pid, new TextEncoder().encode("stty size > d/size; exit\n"));
await terminal.wait();
assert.equal((await event).name, "size");
await watch.stop();

await box.pause();
await box.connect();
assert.ok((await box.getMetrics()).length);
const [twin] = await box.fork();
assert.equal(await twin.files.read("d/size"), "5 50\n");
await Promise.all([box.kill(), twin.kill()]);
assert.equal(await box.isRunning(), false);

const cells = await Interpreter.create();
await cells.runCode("import pandas as pd; table = pd.DataFrame({'n': [1, None]})");
assert.deepEqual((await cells.runCode("table")).results[0].data, { n: [1, null] });
const [figure] = (await cells.runCode("table.plot.bar(title='T');")).results;
assert.equal(figure.chart.title, "T");
const context = await cells.createCodeContext();
assert.equal((await cells.runCode("table", { context })).error.name, "NameError");
await cells.kill();
console.log("passed");
