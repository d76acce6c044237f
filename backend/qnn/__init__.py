"""The binding to Qualcomm's libraries. Nothing in it imports PyTorch, so its worker starts fast."""
