# shellcheck shell=bash
# Bash completion for mstore. Commands and options come from the program's own help, and names and tags from the store
# or the remote.

# Sets `words` to those up to the cursor's. Bash cuts --store=DIR, s3://BUCKET and NAME:TAG into three each.
_mstore_words() {
  local word glue=''
  words=()
  for word in "${COMP_WORDS[@]:1:COMP_CWORD}"; do
    if [[ $word == = && ${words[*]: -1} == --* ]]; then
      continue
    elif [[ ${#words[@]} -gt 0 && -n $word && ($word == [:=] || -n $glue) ]]; then
      words[-1]+=$word
    else
      words+=("$word")
    fi
    glue=${word/#[^:=]*/}
  done
  if [[ ${COMP_WORDS[COMP_CWORD]} == = && ${words[*]: -1} == --* ]]; then words+=(''); fi
}

# Prints the strings under some keys of a command's JSON for `place`, and numbers as vN. A remote that does not answer
# must not hold up the prompt.
_mstore_ask() {
  local keys=$1
  shift
  timeout 3 mstore "${place[@]}" --json "$@" 2>/dev/null |
    sed -nE "s/^ *\"($keys)\": (.*)/\\2/p" | sed -E 's/^([0-9]+),$/"v\1"/' | grep -oE '"([^"\\]|\\.)*"' |
    sed -E 's/^"(.*)"$/\1/; s/\\(.)/\1/g'
}

_mstore() {
  local command='' given=() place=() words current last word i candidates='' stem='' shown='' wants_ref=no
  COMPREPLY=()
  _mstore_words
  current=${words[-1]} last=$((${#words[@]} - 1))
  for ((i = 0; i < last; i++)); do
    word=${words[i]}
    if [[ $word == --store || $word == --remote ]]; then
      ((++i >= last)) && return 0
      place+=("$word" "${words[i]}")
    elif [[ $word == --@(base|expect|tensors) ]]; then
      ((++i >= last)) && wants_ref=yes
    elif [[ $word == --@(as|cache-dir|format|interval|keep|older-than|filter|tag|subtree) ]]; then
      ((++i >= last)) && return 0
    elif [[ -z $command && $word != -* ]]; then
      command=$word
    elif [[ $word != -* ]]; then
      given+=("$word")
    fi
  done
  [[ $command == pull ]] && place=(--remote "${given[0]:-}")
  if [[ $current == -* ]]; then
    candidates=$(mstore ${command:+"$command"} --help 2>/dev/null | sed -nE 's/^  (-.,)?(--[a-z-]+).*/\2/p')
  elif [[ -z $command ]]; then
    candidates=$(mstore --help | sed -nE 's/^  ([a-z]+)  .*/\1/p')
  elif [[ $wants_ref == no && $command:${#given[@]} == @(import:*|convert:*|export:1|cat:1|push:0|pull:0) ]]; then
    return 0
  elif [[ $wants_ref == no && $command:${#given[@]} == @(tag|untag|promote):1 ]]; then
    candidates=$(_mstore_ask tags log -- "${given[0]%%[:@]*}")
  elif [[ $current == *:* ]]; then
    stem=${current%%:*}:
    candidates=$(_mstore_ask 'tags|number' log -- "${stem%:}")
    # Bash replaces only what follows a colon, unless it has been told not to cut there.
    [[ ${COMP_WORDS[COMP_CWORD]} == "$current" ]] && shown=$stem
  else
    candidates=$(_mstore_ask name ls)
  fi
  # Not compgen -W, which would expand a name such as $(command).
  while IFS= read -r word; do
    [[ -n $word && $stem$word == "$current"* ]] && COMPREPLY+=("$shown$(printf %q "$word")")
  done <<<"$candidates"
  return 0
}

complete -o default -F _mstore mstore
