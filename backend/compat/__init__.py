"""Every private name of torch, torchao and ExecuTorch that hexport uses. A release may move any."""
