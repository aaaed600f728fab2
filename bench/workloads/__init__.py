"""Every workload, in the order of the table. Each module lists its own in `WORKLOADS`."""

from importlib import import_module

_MODULES = """startup steps sandbox server terminal batch interfaces features finding endurance
    app growth tokens"""
WORKLOADS = {
    workload.name: workload
    for module in _MODULES.split()
    for workload in import_module(f"{__name__}.{module}").WORKLOADS
}
