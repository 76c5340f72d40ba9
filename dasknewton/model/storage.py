"""A saved model: a Zarr group with an array for each partition of each member, and JSON for the rest."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import zarr

from dasknewton import __version__, formats, locations, outputs
from dasknewton.data import Schema
from dasknewton.encoding import NO_FOLD, Preprocessor
from dasknewton.graphs.grid import Grid
from dasknewton.locations import Location
from dasknewton.model.member import Member
from dasknewton.model.model import Model
from dasknewton.model.weights import ZarrWeightStore, requires_weight_store


def save_model(model: Model, path: Location, estimator: dict[str, Any], inputs: Iterable[Location | None] = ()) -> None:
    """`estimator` holds the estimator's parameters and history, as JSON."""
    preprocessors = list(dict.fromkeys(member.preprocessor for member in model.members))
    with outputs.write_atomically(path, "model", inputs=inputs) as temporary_path:
        members = []
        for index, (member, weight) in enumerate(zip(model.members, model.member_weights, strict=True)):
            store = ZarrWeightStore(temporary_path, prefix=f"member-{index}-weights" if index else "weights")
            store.write_blocks(member.grid, member.iterate_blocks())
            members.append(
                {
                    "preprocessor": preprocessors.index(member.preprocessor),
                    "groups": member.grid.groups,
                    "activation": member.activation,
                    "weight": weight,
                    "fold_index": member.fold_index,
                    "prefix": store.prefix,
                    "checksums": store.checksums,
                }
            )
        attributes = {
            **formats.build_format_attributes("model"),
            "written_by": __version__,
            "schema": model.schema.to_json(),
            "preprocessors": [preprocessor.to_json() for preprocessor in preprocessors],
            "members": members,
            "loss": model.loss,
            "link": model.link,
            "estimator": estimator,
        }
        with locations.translate_errors(path):
            zarr.create_group(locations.open_zarr_store(temporary_path), attributes=attributes, zarr_format=3)


def load_model(path: Location) -> Model:
    saved = formats.read_attributes(path, "model")
    saved = _migrate_version_1(saved) if saved["version"] == 1 else saved
    preprocessors = list(map(Preprocessor.from_json, saved["preprocessors"]))

    def load_member(fields: dict[str, Any]) -> Member:
        grid, preprocessor = Grid(tuple(map(tuple, fields["groups"]))), preprocessors[fields["preprocessor"]]
        store = ZarrWeightStore(locations.make_absolute(path), fields["checksums"], fields["prefix"])
        member = Member(preprocessor, grid, fields["activation"], store, fields["fold_index"])
        return (
            member
            if requires_weight_store(grid, preprocessor.dtype)
            else replace(member, weights=member.read_matrices())
        )

    members, weights = tuple(map(load_member, saved["members"])), tuple(fields["weight"] for fields in saved["members"])
    return Model(Schema.from_json(saved["schema"]), members, saved["loss"], saved["link"], weights)


def _migrate_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 1 holds one network, whose fields are root attributes."""
    member = {name: saved[name] for name in ("groups", "activation", "checksums")}
    member |= {"preprocessor": 0, "weight": 1.0, "fold_index": NO_FOLD, "prefix": "weights"}
    return saved | {"preprocessors": [saved["coding"]], "members": [member]}
