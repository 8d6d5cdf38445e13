"""What every attention kernel is given."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..base import sizes
from ..base.sizes import Size
from ..codegen.bodies import ShaderFile
from ..codegen.views import View

FLASH_NOTE = "flash attention: no scores are stored"


@dataclass(frozen=True)
class Attention:
    q: View
    """[B, S, H, D]"""
    k: View
    """[B, L, KV_HEADS, D]"""
    v: View
    """[B, L, KV_HEADS, DV]"""
    mask: View | None
    """[B, H, S, L]: floats to add, or bools that are true where a key counts."""
    position: Size | None
    """Row s sees keys up to position + s. None if it sees all."""
    scale: float | None
    window: int | None = None
    """Row s sees only this many keys, which end at position + s."""

    def given_to(self, body: ShaderFile) -> ShaderFile:
        """A kernel's body with the sizes and settings that every attention kernel may use."""
        batches, length, heads, depth = self.q.shape
        scale = "inversesqrt(float(max(D, 1)))" if self.scale is None else float(self.scale)
        constants = {
            "B": batches,
            "S": length,
            "H": heads,
            "D": depth,
            "L": self.k.shape[1],
            "KV_HEADS": self.k.shape[2],
            "DV": self.v.shape[3],
            "POSITION": self.position,
            "WINDOW": self.window,
            "SCALE": scale,
        }
        return body.with_common_constants(constants)

    @property
    def scores_shape(self) -> tuple[Size, ...]:
        return self.q.shape[0], self.q.shape[2], self.q.shape[1], self.k.shape[1]

    def flops(self, depth: Size) -> Size:
        return 2 * sizes.product(self.scores_shape) * depth

    def rows(self, start: int, count: Size) -> Attention:
        return replace(
            self,
            q=self.q.narrow(1, start, count),
            mask=self.mask and self.mask.narrow(2, start, count),
            position=None if self.position is None else self.position + start,
        )
