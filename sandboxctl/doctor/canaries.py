"""The doctor's check of whether NetworkPolicy is enforced."""

from controller.enforcement import canaries
from sandboxctl.doctor.finding import Finding

CHECK = "NetworkPolicy"


class Canaries(canaries.Canaries):
    async def check(self) -> Finding:
        result = await self.run("doctor")
        if result.enforced is None:
            return Finding(CHECK, "unknown", result.detail, result.remedy)
        return Finding(CHECK, "ok" if result.enforced else "failed", result.detail, result.remedy)
