{#
  A condition for the rows that tidegate wrote since this model last ran; in a first run or full refresh, for all.
  The model keeps the source's _load_id in the column `kept_as`. Ids are ordered only within a table, so a model
  over several tables keeps a column for each.
#}
{% macro newly_loaded(load_id='_load_id', kept_as='_load_id') -%}
  {%- if is_incremental() -%}
    {{ load_id }} > (select coalesce(max(model.{{ kept_as }}), 0) from {{ this }} as model)
  {%- else -%}
    true
  {%- endif -%}
{%- endmacro %}
