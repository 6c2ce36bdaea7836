def is_ready(source: object, table: object, reader: object) -> bool:
    return False
