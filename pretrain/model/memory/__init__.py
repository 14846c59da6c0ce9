"""The parts that read tables, apart from attention itself."""
