"""Tiers below the KV pools: host memory and disk."""
