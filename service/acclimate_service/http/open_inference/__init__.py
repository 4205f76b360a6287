"""The Open Inference Protocol (KServe v2) over REST, with the binary tensor extension."""
