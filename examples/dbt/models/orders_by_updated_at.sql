-- For comparison, not for copying: the usual filter misses late rows and deletes.
{{ config(materialized='incremental', unique_key='id') }}

select id, ordered_on, amount, updated_at
from {{ source('bronze', 'orders') }}
where _deleted_at is null
{% if is_incremental() %}
  and updated_at > (select max(updated_at) from {{ this }})
{% endif %}
