;; Print the arguments on one line.
(module
  (import "wasi_snapshot_preview1" "args_sizes_get" (func $sizes (param i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "args_get" (func $arguments (param i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
  ;; 0: how many; 4: their size; 8: an iovec; 16: a count; 32: pointers; 256 KiB: their text
  (memory (export "memory") 8)
  (func (export "_start") (local $from i32) (local $end i32) (local $at i32)
    (drop (call $sizes (i32.const 0) (i32.const 4)))
    (drop (call $arguments (i32.const 32) (i32.const 262144)))
    (local.set $end (i32.add (i32.const 262143) (i32.load (i32.const 4))))
    (local.set $from
      (select (i32.load (i32.const 36)) (local.get $end)
        (i32.gt_u (i32.load (i32.const 0)) (i32.const 1))))
    (local.set $at (local.get $from))
    (loop $spaces
      (if (i32.eqz (i32.load8_u (local.get $at)))
        (then (i32.store8 (local.get $at) (i32.const 32))))
      (local.set $at (i32.add (local.get $at) (i32.const 1)))
      (br_if $spaces (i32.le_u (local.get $at) (local.get $end))))
    (i32.store8 (local.get $end) (i32.const 10))
    (loop $rest
      (i32.store (i32.const 8) (local.get $from))
      (i32.store (i32.const 12) (i32.sub (local.get $at) (local.get $from)))
      (if (call $write (i32.const 1) (i32.const 8) (i32.const 1) (i32.const 16))
        (then (call $exit (i32.const 1))))
      (local.set $from (i32.add (local.get $from) (i32.load (i32.const 16))))
      (br_if $rest (i32.lt_u (local.get $from) (local.get $at))))))
