"""Which nodes go to the NPU, and why the others do not."""

from hexport.partitioner.htp import HtpPartitioner
from hexport.partitioner.plan import Fallback

__all__ = ["Fallback", "HtpPartitioner"]
