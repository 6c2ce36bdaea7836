# Written by `tidegate dbt-sources`, for dbt 1.10 or later. Write it again when tables or keys change.
version: 2
sources:
- name: bronze
  schema: bronze
  loader: tidegate
  quoting:
    schema: true
    identifier: true
  config:
    freshness:
      warn_after:
        count: 12
        period: hour
      error_after:
        count: 24
        period: hour
  tables:
  - name: order_versions
    identifier: order_versions
    config:
      loaded_at_query: select max(last_success) from "main"."_tidegate_state" where table_schema = 'bronze' and table_name = 'order_versions'
    columns:
    - name: id
      quote: true
      data_type: INTEGER
      data_tests:
      - unique:
          config:
            where: '"is_current" or "valid_to" is null'
      - not_null
    - name: ordered_on
      quote: true
      data_type: DATE
    - name: amount
      quote: true
      data_type: DECIMAL(10,2)
    - name: updated_at
      quote: true
      data_type: TIMESTAMP
    - name: version_key
      quote: true
      data_type: BIGINT
      data_tests:
      - unique
      - not_null
    - name: valid_from
      quote: true
      data_type: TIMESTAMP WITH TIME ZONE
      data_tests:
      - not_null
    - name: valid_to
      quote: true
      data_type: TIMESTAMP WITH TIME ZONE
    - name: is_current
      quote: true
      data_type: BOOLEAN
      data_tests:
      - not_null
    - name: _load_id
      quote: true
      data_type: BIGINT
      description: Rises with each load of this table, in commit order.
    - name: _loaded_at
      quote: true
      data_type: TIMESTAMP WITH TIME ZONE
      description: When the load that last changed the row began.
  - name: orders
    identifier: orders
    config:
      loaded_at_query: select max(last_success) from "main"."_tidegate_state" where table_schema = 'bronze' and table_name = 'orders'
    columns:
    - name: id
      quote: true
      data_type: INTEGER
      data_tests:
      - unique
      - not_null
    - name: ordered_on
      quote: true
      data_type: DATE
    - name: amount
      quote: true
      data_type: DECIMAL(10,2)
    - name: updated_at
      quote: true
      data_type: TIMESTAMP
    - name: _deleted_at
      quote: true
      data_type: TIMESTAMP WITH TIME ZONE
      description: Set if the source no longer has the row.
    - name: _load_id
      quote: true
      data_type: BIGINT
      description: Rises with each load of this table, in commit order.
    - name: _loaded_at
      quote: true
      data_type: TIMESTAMP WITH TIME ZONE
      description: When the load that last changed the row began.
