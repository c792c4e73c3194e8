"""Compiling outside the decoding threads, so that a new shape never stalls the sentences in progress."""

import collections
import math
import threading
from collections.abc import Callable

from transformer_jax.decoding.buckets import Shape


class CompiledShapes:
    """The shapes for which the encoder, or the decoder's slots, have been compiled on every device.

    A shape can stand in for any other that is no longer. That only costs speed.
    """

    def __init__(self) -> None:
        self._ready: tuple[Shape, ...] = ()
        self._lock, self._in_background = threading.Lock(), threading.Lock()
        self._locks: dict[Shape, threading.Lock] = collections.defaultdict(threading.Lock)

    def require(self, shape: Shape, compile: Callable[[Shape], None]) -> None:
        """Compiles `shape` in the caller's thread, unless another one can stand in for it."""
        if not self._stand_ins(shape):
            self._compile(shape, compile)

    def nearest(self, shape: Shape, compile: Callable[[Shape], None]) -> Shape:
        """`shape` if it is compiled. If not, a stand-in, while a background thread compiles one shape at a time."""
        if shape in self._ready:
            return shape
        stand_in = min(self._stand_ins(shape), key=lambda other: (-min(other[0], shape[0]), math.prod(other)))
        if self._in_background.acquire(blocking=False):
            threading.Thread(target=self._compile_in_background, args=(shape, compile), name="compiling").start()
        return stand_in

    def _stand_ins(self, shape: Shape) -> list[Shape]:
        return [other for other in self._ready if other[1] >= shape[1]]

    def _compile(self, shape: Shape, compile: Callable[[Shape], None]) -> None:
        with self._lock:
            lock = self._locks[shape]
        with lock:
            if shape not in self._ready:
                compile(shape)
                self._add(shape)

    def _compile_in_background(self, shape: Shape, compile: Callable[[Shape], None]) -> None:
        try:
            self._compile(shape, compile)
        except Exception:  # Such as a lack of memory. The search that takes the shape meets it too, and has a caller.
            self._add(shape)
        finally:
            self._in_background.release()

    def _add(self, shape: Shape) -> None:
        with self._lock:
            self._ready += (shape,)
