"""comm-lib as a torch.distributed back end for CPU tensors.

Importing this package registers the back end: `torch.distributed.init_process_group("commlib")`.
"""

__all__: list[str] = []


def _register() -> None:
    # `import torch` calls this through the entry point, so it must exist before that import.
    import torch.distributed as dist

    if dist.is_available():
        from ._backend import BACKEND_NAME
        from ._process_group import ProcessGroup

        dist.Backend.register_backend(
            BACKEND_NAME, ProcessGroup, extended_api=True, devices=["cpu"]
        )


_register()
