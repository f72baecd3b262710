"""The part of a model's fingerprint that is not its weights. Changing its encoding makes stored results outdated."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pipelines.inference.manifest import Manifest
from pipelines.inference.plans import Plans

# Fields are listed by exclusion, so that a new one is covered. `members` is covered by the selected checkpoints' plans.
_DESCRIPTIVE_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("name", "caveat", "licence", "citation", "sha256", "phantom_answers", "members"), True),
    "minimal_channels": True,  # it selects which exams are accepted, and changes no label
    "regions": {"__all__": {"name"}},
}


def hash_settings(manifest: Manifest, networks: Sequence[tuple[str, Plans]]) -> str:
    """Return a SHA-256 of every setting in `manifest` and `networks` that affects the labels.

    `networks` has each checkpoint's network type and plans. Descriptive text is excluded.
    Defaults and None are omitted, so adding an optional field keeps the hash of models that do not set it.
    """
    settings = [
        manifest.model_dump(exclude=_DESCRIPTIVE_FIELDS, exclude_defaults=True),
        *([network_type, _select_plans_settings(plans)] for network_type, plans in networks),
    ]
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=sorted).encode()).hexdigest()


def _select_plans_settings(plans: Plans) -> dict[str, Any]:
    settings = asdict(plans) | {"outputs": [[output.values, output.paints] for output in plans.outputs]}
    return {name: value for name, value in settings.items() if name != "channel_names" and value is not None}
