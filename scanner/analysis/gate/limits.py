"""Resolves a policy's explicit limits and the defaults to the limits in force."""

from typing import Literal, NamedTuple, cast

import numpy as np

from scanner.analysis.gate.policy import ANY_REASON, Limits, Policy
from scanner.checks.reasons import STATUS_REASONS
from scanner.schema import Floats

Scope = Literal["set", "shard", "changed_shard"]
LimitKey = Literal["flagged", "reasons", "unreadable_rows", "drift", "where"]

# The default limits for the dataset. The false-alarm rate is added to `flagged` and `reasons`.
DEFAULT_LIMITS: dict[LimitKey, float] = {
    "flagged": 0.05,
    "reasons": 0.03,
    "unreadable_rows": 0.01,
    "drift": 0.15,
}
# What a scope adds to the default limits. A changed shard has to meet the dataset's limits, except
# for drift, which varies with a shard's subject matter.
DEFAULT_MARGINS: dict[Scope, dict[LimitKey, float]] = {
    "set": {},
    "shard": {"flagged": 0.07, "reasons": 0.05, "unreadable_rows": 0.04, "drift": 0.15},
    "changed_shard": {"drift": 0.15},
}


class EffectiveLimit(NamedTuple):
    """A maximum fraction of rows, and whether only a significant excess fails."""

    fraction: float
    allows_for_chance: bool


class ScopeLimits:
    """The limits in force for one scope of a policy.

    Args:
        policy: The explicit limits.
        scope: The policy's section.
        false_alarm_rate: Raises the default limits.
    """

    def __init__(self, policy: Policy, scope: Scope, false_alarm_rate: float) -> None:
        self.scope = scope
        self._policy, self._false_alarm_rate = policy, false_alarm_rate
        sections = {"set": policy.set, "shard": policy.shard, "changed_shard": policy.changed_shard}
        self._explicit_limits = sections[scope]
        # The scope's own section, and those of the wider scopes.
        self._sections = [*sections.values()][: [*sections].index(scope) + 1]

    def resolve_limit(self, key: LimitKey, reason: str | None = None) -> EffectiveLimit:
        """Return the explicit limit, or else a default that admits what explicit limits admit."""
        explicit_limit = _get_explicit_limit(self._explicit_limits, key, reason)
        if explicit_limit is not None:
            return EffectiveLimit(explicit_limit, self._policy.allow_for_chance)

        default_limit = self._get_default_limit(key)
        lower_bounds: list[float | None] = [default_limit]
        for limits in self._sections:
            lower_bounds.append(_get_explicit_limit(limits, key, reason))
            if key == "flagged":
                lower_bounds.append(default_limit + limits.reasons.get(ANY_REASON, 0))
            elif key == "reasons":
                lower_bounds.append(limits.flagged)
                if reason in STATUS_REASONS:
                    lower_bounds.append(limits.unreadable_rows)
        fraction = max(filter(None, lower_bounds)) + DEFAULT_MARGINS[self.scope].get(key, 0)
        return EffectiveLimit(min(round(fraction, 6), 1), allows_for_chance=True)

    def apply_allowances(self, key: LimitKey, reason: str | None, allowances_S: Floats) -> Floats:
        """Return each shard's limit. Its allowance raises the default, but no explicit limit."""
        fraction = self.resolve_limit(key, reason).fraction
        if _get_explicit_limit(self._explicit_limits, key, reason) is not None:
            return np.full_like(allowances_S, fraction)
        default_limit = self._get_default_limit(key) + DEFAULT_MARGINS[self.scope].get(key, 0)
        return (default_limit + allowances_S).round(6).clip(fraction, 1)

    @property
    def conditions(self) -> list[str]:
        """The SQL conditions that have a limit in this scope. Each is a `reason` of `where`."""
        return [*self._explicit_limits.where]

    @property
    def listed_reasons(self) -> list[str]:
        """The reasons that have an explicit limit in this scope or a wider one, sorted."""
        reasons = {reason for limits in self._sections for reason in limits.reasons}
        return sorted(reasons - {ANY_REASON})

    @property
    def exempt_reasons(self) -> set[str]:
        """The reasons whose rows are held to the reason's own limit only.

        A limit of 1 always exempts. Unless `flagged` is explicit, so does any limit above the
        default, which the default for `flagged` would otherwise override.
        """
        has_default_flagged = self._explicit_limits.flagged is None
        default_limit = self._get_default_limit("reasons")
        reasons = set()
        for limits in self._sections:
            listed_limits = {**limits.reasons}
            if has_default_flagged and limits.unreadable_rows is not None:
                listed_limits = (
                    dict.fromkeys(STATUS_REASONS, limits.unreadable_rows) | listed_limits
                )
            reasons |= {
                reason
                for reason, limit in listed_limits.items()
                if limit == 1 or (has_default_flagged and limit > default_limit)
            }
        return reasons - {ANY_REASON}

    def _get_default_limit(self, key: LimitKey) -> float:
        return DEFAULT_LIMITS[key] + (
            self._false_alarm_rate if key in ("flagged", "reasons") else 0
        )


def _get_explicit_limit(limits: Limits, key: LimitKey, reason: str | None) -> float | None:
    if key == "where":
        return limits.where.get(reason or "")
    if key == "reasons":
        return limits.reasons.get(reason or "", limits.reasons.get(ANY_REASON))
    return cast(float | None, getattr(limits, key))
