"""The chat template that is trained with and saved: the model's own, with Jinja around it for what it lacks.

It takes messages in OpenAI's shape. Only the steps that a template needs are added, and they can be taken off again.
"""

import json
import re
from datetime import date
from typing import Any

from raytune_vlm.lm.dialect import Dialect

_BEGIN, _END = "{#- raytune_vlm: the original template begins #}\n", "{#+ raytune_vlm: the original template ends #}"
_THINKS = "{#- raytune_vlm: trained with thinking #}\n"
_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")

# Below, `$NAME` is a value of ours. `PARTS(x)` is a message's content as a list of parts, and `TEXT(x)` a text's.
_DEFAULT = """
{%- if $NAME is not defined %}{% set $NAME = $VALUE %}{% endif %}
"""
_LIST_TOOLS = """
{%- if tools %}
  {%- set said = PARTS(messages[0].content) + TEXT('\\n\\n') if messages[0].role == 'system' else [] %}
  {%- set listed = 'You can call these tools:\\n' ~ tools | tojson %}
  {%- set messages = [{'role': 'system', 'content': said + TEXT(listed)}] + messages[1 if said else 0:] %}
  {%- set tools, adapted.changed = none, true %}
{%- endif %}
"""
_WRITE_CALLS = """
{%- if messages | selectattr('tool_calls') | list %}
  {%- set adapted.messages, adapted.changed = [], true %}
  {%- for turn in messages %}
    {%- if turn.tool_calls %}
      {%- set spoke = PARTS(turn.content) | selectattr('text') | list %}
      {%- set written %}
        {%- for call in turn.tool_calls %}
          {%- set given = call.function.arguments %}
          {{- '\\n' if spoke or not loop.first }}{"name": {{ call.function.name | tojson }}
          {{- ', "arguments": ' ~ (given if given is string else given | tojson) ~ '}' }}
        {%- endfor %}
      {%- endset %}
      {%- set rest = turn | items | rejectattr('0', 'eq', 'tool_calls') | list %}
      {%- set turn = dict(rest, content=PARTS(turn.content) + TEXT(written)) %}
    {%- endif %}
    {%- set adapted.messages = adapted.messages + [turn] %}
  {%- endfor %}
  {%- set messages = adapted.messages %}
{%- endif %}
"""
_QUOTE_ARGUMENTS = """
{%- if messages | selectattr('tool_calls') | list %}
  {%- set adapted.messages = [] %}
  {%- for turn in messages %}
    {%- set adapted.calls = [] %}
    {%- for call in turn.tool_calls or [] %}
      {%- set given = call.function.arguments %}
      {%- set function = dict(call.function, arguments=given if given is string else given | tojson) %}
      {%- set adapted.calls = adapted.calls + [dict(call, function=function)] %}
    {%- endfor %}
    {%- set turn = dict(turn, content=turn.content or '', tool_calls=adapted.calls) if adapted.calls else turn %}
    {%- set adapted.messages = adapted.messages + [turn] %}
  {%- endfor %}
  {%- set messages = adapted.messages %}
{%- endif %}
"""
_RESULTS_AS_QUESTIONS = """
{%- if messages | selectattr('role', 'eq', 'tool') | list %}
  {%- set adapted.messages, adapted.changed = [], true %}
  {%- for turn in messages %}
    {%- if $JOINED and turn.role in ('tool', 'user') and not loop.first and loop.previtem.role == 'tool' %}
      {%- set content = adapted.messages[-1].content + TEXT('\\n') + PARTS(turn.content) %}
      {%- set adapted.messages = adapted.messages[:-1] + [{'role': 'user', 'content': content}] %}
    {%- else %}
      {%- set turn = dict(turn, role='user', content=PARTS(turn.content)) if turn.role == 'tool' else turn %}
      {%- set adapted.messages = adapted.messages + [turn] %}
    {%- endif %}
  {%- endfor %}
  {%- set messages = adapted.messages %}
{%- endif %}
"""
_FOLD_SYSTEM = """
{%- if messages[0].role == 'system' and messages[1:] and messages[1].role == 'user' %}
  {%- set content = PARTS(messages[0].content) + TEXT('\\n\\n') + PARTS(messages[1].content) %}
  {%- set messages, adapted.changed = [{'role': 'user', 'content': content}] + messages[2:], true %}
{%- endif %}
"""
_SHAPE_CONTENT = """
{%- if adapted.changed or $NEEDED %}
  {%- set adapted.messages = [] %}
  {%- for turn in messages %}
    {%- set closing, content = $CLOSING if turn['role'] == 'assistant' else '', turn['content'] %}
    {%- if content is string and $TAKES_TEXT %}
      {%- set content = content ~ closing %}
    {%- elif content is not string and content | length == 1 and content[0]['type'] == 'text' and $TAKES_PARTS %}
      {%- set content = TEXT(content[0]['text'] ~ closing) %}
    {%- else %}
      {%- set own = namespace(parts=[], text='', moved=false) %}
      {%- for part in PARTS(content) + (TEXT(closing) if closing else []) %}
        {%- if $MOVES_IMAGES and part.type != 'text' and own.parts and own.parts[-1].text %}
          {%- set own.moved = true %}
        {%- endif %}
        {%- set own.text = own.text ~ (part.text if part.type == 'text' else $IMAGE) %}
        {%- if part.type == 'text' and own.parts and own.parts[-1].type == 'text' %}
          {%- set own.parts = own.parts[:-1] + TEXT(own.parts[-1].text ~ part.text) %}
        {%- else %}
          {%- set own.parts = own.parts + [part] %}
        {%- endif %}
      {%- endfor %}
      {%- set content = (TEXT(own.text) if own.moved else own.parts) if $TAKES_PARTS else own.text %}
    {%- endif %}
    {%- set turn = turn if content == turn['content'] else dict(turn, content=content) %}
    {%- set adapted.messages = adapted.messages + [turn] %}
  {%- endfor %}
  {%- set messages = adapted.messages %}
{%- endif %}
"""
_FOLLOW_PROMPT = """
{%- endmacro %}
{%- if adapted.answered and messages[1:] %}
  {%- set answer, question = messages[-1], [$QUESTION] %}
  {%- set thought = (answer.reasoning_content or '') | trim if $CLOSING else '' %}
  {%- set asked, text = original(messages[:-1], true), original(messages, false) %}
  {%- set opened = $CLOSING and asked.rstrip().endswith($OPENING | trim) %}
  {%- set closing = $CLOSING if thought or opened else '' %}
  {%- if not text.startswith(asked) and not opened %}
    {%- set head, alone = original(question, true), original(question + [answer], false) %}
    {%- set text = asked ~ alone[head | length:] if alone.startswith(head) else text %}
  {%- endif %}
  {%- set written = text[asked | length:] %}
  {%- if not (text.startswith(asked) and thought in written and closing | trim in written) %}
    {%- set head = original(question + [$ANSWER], false).split($MARK)[0] %}
    {%- set bare = answer | items | rejectattr('0', 'in', ('reasoning_content', 'thinking', 'reasoning')) | list %}
    {%- set alone = original(question + [dict(bare)], false) %}
    {%- if closing and not alone.startswith(head) %}
      {%- set head = alone.rpartition(closing | trim)[:2] | join or head %}
    {%- endif %}
    {{- raise_exception('This answer cannot follow its prompt.') if not alone.startswith(head) }}
    {%- set text = asked ~ ($OPENING if thought and not opened else '') ~ thought ~ closing ~ alone[head | length:] %}
  {%- endif %}
  {{- text }}
{%- else %}
  {{- original(messages, add_generation_prompt) }}
{%- endif %}
"""
_CLOSE_LAST = """
{{- $END if adapted.answered }}
"""
_START = """
{%- set adapted = namespace(changed=false, answered=messages[-1].role == 'assistant' and not add_generation_prompt) %}
"""


def original(source: str) -> tuple[str, bool]:
    """A template as it was before anything was put around it, and whether it was saved with thinking on.

    Its date is fixed: printing today's would change the data, and so a run's identity, every day.
    """
    thinks = source.startswith(_THINKS)
    if _BEGIN in source and _END in source:
        source = source.partition(_BEGIN)[2].rpartition(_END)[0] + "\n"
    return _TODAY.sub(lambda call: repr(date(2025, 1, 1).strftime(call[2])), source), thinks


def _filled(step: str, **values: Any) -> str:
    step = re.sub(r"PARTS\((.*?)\)", r"(TEXT(\1) if \1 is string else \1 or [])", step.lstrip())
    step = re.sub(r"TEXT\((.*?)\)", r"[{'type': 'text', 'text': \1}]", step)
    return re.sub(r"\$([A-Z_]+)", lambda name: json.dumps(values[name[1].lower()], ensure_ascii=False), step)


def _shape_content(dialect: Dialect, closing: str) -> str:
    """Joins neighbouring texts, and gives each content the form that the template reads. Empty if it never has to."""
    if closing or dialect.moves_images:
        needed = "true"
    elif not dialect.takes_text:
        needed = "messages | selectattr('content', 'string') | list"
    elif dialect.image_token and not dialect.takes_parts:
        needed = "messages | rejectattr('content', 'string') | list"
    elif dialect.lists_tools and dialect.shows_results and dialect.shows("system", False):
        return ""
    else:
        needed = "false"
    return _filled(
        _SHAPE_CONTENT.replace("$NEEDED", needed),
        closing=closing,
        image=(dialect.image_token or "") + "\n" * dialect.moves_images,
        **{name: getattr(dialect, name) for name in ("takes_text", "takes_parts", "moves_images")},
    )


def saved(dialect: Dialect, close_turns: bool) -> str:
    """With `close_turns`, each answer gets the end of text where the template gives it no end token, as LLaVA's."""
    end = "" if dialect.closes else dialect.end_tokens[0]
    closing = end * (close_turns and not dialect.shows_calls)  # a template writes calls after the content
    before = [
        *(
            _filled(_DEFAULT.replace("$NAME", name), value=value)
            for name, value in dialect.variables.items()
            if name in dialect.source
        ),
        _filled(_LIST_TOOLS) * (not dialect.lists_tools),
        _filled(_QUOTE_ARGUMENTS) * dialect.quotes_arguments if dialect.shows_calls else _filled(_WRITE_CALLS),
        _filled(_RESULTS_AS_QUESTIONS, joined=dialect.alternates) * (not dialect.shows_results),
        _filled(_FOLD_SYSTEM) * (not dialect.shows("system", False)),
        _shape_content(dialect, closing),
    ]
    after = [_filled(_CLOSE_LAST, end=end)] * bool(end and not closing)
    if not dialect.follows_prompts:
        examples = {"question": dialect.message("user", "?"), "answer": dialect.message("assistant", "§"), "mark": "§"}
        before.append("{%- macro original(messages, add_generation_prompt) %}\n")
        after.insert(0, _filled(_FOLLOW_PROMPT, **vars(dialect.marks), **examples))
    thinks = _THINKS * dialect.variables["enable_thinking"]
    if not (thinks or any(before) or after):
        return dialect.source
    source = re.sub(r"\r?\n\Z", "", dialect.source)  # as Jinja does
    return "".join([thinks, _filled(_START), *before, _BEGIN, source, _END, "\n", *after])
