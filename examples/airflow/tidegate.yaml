# The DAG gives the source and the target, as Airflow connections.
pipeline: shop
defaults:
  schema: bronze
tables:
  orders: {cursor: updated_at, deletes: apply, full_above: 50%}
  customers: {}
