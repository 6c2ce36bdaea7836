"""What a run needs around the engine: connections and threads, progress and logs, memory and scratch space."""
