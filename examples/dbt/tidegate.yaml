source: shop.duckdb
target: warehouse.duckdb
defaults:
  schema: bronze
  stamp: true # adds _load_id, which the models follow
tables:
  orders: {deletes: mark} # a delete stays as a row, so that a model can see it
  order_versions: {table: orders, mode: scd2} # remembers the day that an order was moved from
