-- A deleted order first replaces its old row, as any change does. Then the hook removes it.
{{ config(
    materialized='incremental',
    unique_key='id',
    post_hook='delete from {{ this }} where _deleted_at is not null'
) }}

select id, ordered_on, amount, updated_at, _deleted_at, _load_id
from {{ source('bronze', 'orders') }}
where {{ newly_loaded() }}
