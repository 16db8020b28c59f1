"""Decides what each step computes. Plain Python: nothing here touches a device."""
