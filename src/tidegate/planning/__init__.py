"""From names and options to a `Flow`, and under the table's lock to a `Job`. Nothing here writes."""
