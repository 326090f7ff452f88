"""Fits a small network with DistributedDataParallel, and prints its loss and parameters.

torchrun --standalone --nproc-per-node 2 train.py
"""

import json

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import commlib  # noqa: F401


def make_problem() -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    inputs = torch.randn(240, 2)
    return model, inputs, (inputs[:, :1] - 2 * inputs[:, 1:]).tanh()


def train(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    """Returns the final loss on these inputs."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    with torch.no_grad():
        return nn.functional.mse_loss(model(inputs), targets)


def main() -> None:
    dist.init_process_group("commlib")
    model, inputs, targets = make_problem()
    share = slice(dist.get_rank(), None, dist.get_world_size())
    loss = train(DistributedDataParallel(model), inputs[share], targets[share])
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        parameters = nn.utils.parameters_to_vector(model.parameters())
        print(json.dumps({"loss": loss.item(), "parameters": parameters.tolist()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
