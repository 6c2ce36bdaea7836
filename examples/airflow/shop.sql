-- A small source to try the DAG on.
CREATE TABLE customers (id integer PRIMARY KEY, name text NOT NULL);
CREATE TABLE orders (
    id bigint PRIMARY KEY,
    customer_id integer NOT NULL,
    amount numeric(12, 2) NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON orders (updated_at);

INSERT INTO customers SELECT n, 'customer ' || n FROM generate_series(1, 20) AS n;
INSERT INTO orders
SELECT n, n % 20 + 1, n * 1.25, timestamptz '2025-01-01 00:00+00' + n * interval '1 hour' FROM generate_series(1, 200) AS n;
ANALYZE;
