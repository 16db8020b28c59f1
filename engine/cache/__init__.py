"""The prefix cache and the KV pages behind it. Plain Python: nothing here touches a device."""
