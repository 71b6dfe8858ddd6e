"""Telling other programs' nftables transactions from our own, while steps run side by side."""

import asyncio

from nodemesh.agent.features.firewall import nft, tables
from nodemesh.agent.linux import kernel


def test_a_listing_made_during_our_own_transaction_hides_no_later_change(monkeypatch):
    transactions = []

    async def read():
        return list(transactions)

    listing = kernel.CachedRead(read, tables.foreign_generation)

    async def transact(commands):
        transactions.append("ours")
        await listing()  # Another step looks before nft has exited.

    monkeypatch.setattr(nft, "transact", transact)
    monkeypatch.setattr(kernel, "nftables_generation", lambda: len(transactions))
    asyncio.run(tables.replace(nft.TABLE, []))
    transactions.append("theirs")
    assert asyncio.run(listing()) == ["ours", "theirs"]
