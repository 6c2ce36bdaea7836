"""Real servers, database handles and checks that the tests and the benchmarks share."""
