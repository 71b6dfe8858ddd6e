"""What a backup holds, and what a restore would change."""

import asyncio
import dataclasses
from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace

from nodemesh.errors import NodemeshError
from nodemesh.kube.authority import rewritten
from nodemesh.kube.backup import changes, contents
from nodemesh.kube.backup.contents import Stored, name_of
from nodemesh.pki.authority import Authority
from tests.support.backups import BACKUP, record, secret


def stored(*bodies):
    return Stored(
        {name_of(body): body for body in bodies if "type" not in body},
        {name_of(body): body for body in bodies if "type" in body},
    )


def test_half_of_a_restore_is_not_backed_up():
    api = AsyncMock(**{"get.return_value": {"spec": {"holderIdentity": "restore/1"}}})
    with pytest.raises(NodemeshError, match="a restore has not finished"):
        asyncio.run(contents.take(api))


def test_every_secret_of_our_own_types_is_a_key_but_tokens():
    kinds = ("nodemesh.io/keyring", "nodemesh.io/later", "nodemesh.io/join-token", "Opaque")
    found = stored(*(secret(kind, kind=kind) for kind in kinds)).keyrings
    assert [key["type"] for key in found] == list(kinds[:2])


def test_a_generated_authority_is_replaced_and_a_supplied_one_only_if_it_is_missing():
    assert len(changes.to_keys(BACKUP, stored(secret("nodemesh-authority", "new")))) == 1
    supplied = replace(BACKUP, authority=secret("company-ca"))
    assert changes.to_keys(supplied, stored(secret("company-ca", "new"))) == []
    assert [change.name for change in changes.to_keys(supplied, stored())] == ["company-ca"]


def test_an_authority_that_was_rotated_since_the_backup_is_kept():
    first, second, third = (Authority.create(name) for name in "abc")
    original = rewritten(secret("nodemesh-authority"), first)
    trusting = rewritten(original, dataclasses.replace(first, successor=second))
    rotated = rewritten(rewritten(trusting, dataclasses.replace(second, predecessor=first)), second)
    again = rewritten(rotated, dataclasses.replace(third, predecessor=second))

    def restores(saved, present):
        return bool(changes.to_keys(replace(BACKUP, authority=saved), stored(present)))

    assert not any(restores(old, new) for old in (original, trusting) for new in (rotated, again))
    assert restores(again, original)
    assert restores(original, trusting)


def test_addresses_given_out_after_the_backup_are_taken_back_only_in_its_clusters():
    later = record("node", "later", membership={"cluster": "prod"})
    elsewhere = record("node", "elsewhere", membership={"cluster": "test"})
    planned = changes.to_records(BACKUP, stored(*BACKUP.records, later, elsewhere))
    assert [(change.name, change.new) for change in planned] == [(name_of(later), None)]


def test_only_a_live_services_record_is_marked_and_the_mark_is_no_difference():
    live = record("service", "web", version="1", versions={"1": {"replicas": 2}})
    deleted = record("service", "old", volumes={"a": ["data"]})
    backup = replace(BACKUP, records=(live, deleted))
    written = [change.new for change in changes.to_records(backup, stored())]
    assert ["restored" in body["data"]["record.json"] for body in written] == [True, False]
    assert changes.to_records(backup, stored(*written)) == []
    assert changes.to_records(backup, stored(live, deleted)) == []
