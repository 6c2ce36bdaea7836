-- Each day that a load touched is summed again. A closed version is stamped too, so those days include the one that
-- an order was moved from or deleted from.
{{ config(
    materialized='incremental',
    unique_key='ordered_on',
    post_hook='delete from {{ this }} where orders = 0'
) }}

select
    ordered_on,
    count(*) filter (where is_current) as orders,
    sum(amount) filter (where is_current) as revenue,
    max(_load_id) as _load_id
from {{ source('bronze', 'order_versions') }}
where ordered_on in (select ordered_on from {{ source('bronze', 'order_versions') }} where {{ newly_loaded() }})
group by ordered_on
