"""Small WASI modules, as text."""

_CALLS = {
    "fd_write": "i32 i32 i32 i32",
    "fd_read": "i32 i32 i32 i32",
    "path_open": "i32 i32 i32 i32 i32 i64 i64 i32 i32",
    "environ_get": "i32 i32",
    "environ_sizes_get": "i32 i32",
    "sock_accept": "i32 i32 i32",
}


def module(body, text=""):
    """Its memory has `text` at 1024."""
    imports = "".join(
        f'(import "wasi_snapshot_preview1" "{name}" (func ${name} (param {takes}) (result i32)))'
        for name, takes in _CALLS.items()
    )
    return f"""(module {imports}
      (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
      (memory (export "memory") 2) (data (i32.const 1024) "{text}")
      (func $send (param $to i32) (param $at i32) (param $size i32)
        (i32.store (i32.const 0) (local.get $at)) (i32.store (i32.const 4) (local.get $size))
        (drop (call $fd_write (local.get $to) (i32.const 0) (i32.const 1) (i32.const 8))))
      (func (export "_start") (local $error i32) {body}))"""


def _opening(path, flags, rights, then):
    return module(
        f"""(local.set $error (call $path_open (i32.const 3) (i32.const 1) (i32.const 1024)
              (i32.const {len(path)}) (i32.const {flags}) (i64.const {rights}) (i64.const 0)
              (i32.const 0) (i32.const 16)))
            (if (local.get $error) (then (call $exit (local.get $error)))) {then}""",
        path,
    )


def reading(path):
    """Prints the file, or exits with WASI's error number."""
    copy = """(i32.store (i32.const 0) (i32.const 2048)) (i32.store (i32.const 4) (i32.const 999))
        (drop (call $fd_read (i32.load (i32.const 16)) (i32.const 0) (i32.const 1) (i32.const 20)))
        (call $send (i32.const 1) (i32.const 2048) (i32.load (i32.const 20)))"""
    return _opening(path, 0, 2, copy)


def writing(path):
    """Writes the file's name into it."""
    send = f"(call $send (i32.load (i32.const 16)) (i32.const 1024) (i32.const {len(path)}))"
    return _opening(path, 1, 64, send)


def growing(mebibytes):
    """Exits 1 if it is refused that much more memory."""
    return module(
        f"(call $exit (i32.lt_s (memory.grow (i32.const {mebibytes * 16})) (i32.const 0)))"
    )


SPINNING = module("(loop $again (br $again))")
TRAPPING = module("unreachable")
ACCEPTING = module("(call $exit (call $sock_accept (i32.const 5) (i32.const 0) (i32.const 0)))")
CONNECTING = (
    """(module (import "wasi_snapshot_preview1" "sock_open" (func)) (func (export "_start")))"""
)
PRINTING_ITS_VARIABLES = module(
    """(drop (call $environ_sizes_get (i32.const 16) (i32.const 20)))
       (drop (call $environ_get (i32.const 2048) (i32.const 8192)))
       (call $send (i32.const 1) (i32.const 8192) (i32.load (i32.const 20)))"""
)
NOT_PERMITTED, BAD_DESCRIPTOR = 63, 8
