source: ${SHOP_URL}
target: ${WAREHOUSE_URL}
tables:
  orders: {cursor: updated_at, lookback: 3h, deletes: mark, stamp: true}
  customers:
    mode: scd2
    transform: SELECT id, lower(email) AS email FROM changes
