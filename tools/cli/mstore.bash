# shellcheck shell=bash
# Bash completion for mstore. Commands and options come from the program's own help, and names from the store or
# the remote.

# Sets `words` to those before the cursor. Bash cuts --store=DIR, s3://BUCKET and NAME:TAG into three each.
_mstore_words() {
  local word glue=''
  words=()
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    if [[ $word == = && ${words[*]: -1} == --* ]]; then
      continue
    elif [[ ${#words[@]} -gt 0 && ($word == [:=] || -n $glue) ]]; then
      words[-1]+=$word
    else
      words+=("$word")
    fi
    glue=${word/#[^:=]*/}
  done
}

_mstore() {
  local current=${COMP_WORDS[COMP_CWORD]} command='' first='' place=() words word i candidates
  COMPREPLY=()
  _mstore_words
  for ((i = 0; i < ${#words[@]}; i++)); do
    word=${words[i]}
    if [[ $word == --store || $word == --remote ]]; then
      ((++i >= ${#words[@]})) && return 0
      place+=("$word" "${words[i]}")
    elif [[ $word == --as || $word == --base || $word == --expect || $word == --interval ]]; then
      ((++i))
    elif [[ -z $command && $word != -* ]]; then
      command=$word
    elif [[ -z $first && $word != -* ]]; then
      first=$word
    fi
  done
  if [[ $current == -* ]]; then
    candidates=$(mstore ${command:+"$command"} --help 2>/dev/null | sed -nE 's/^  (-.,)?(--[a-z-]+).*/\2/p')
  elif [[ -z $command ]]; then
    candidates=$(mstore --help | sed -nE 's/^  ([a-z]+)  .*/\1/p')
  elif [[ $command != import && $command != convert && (-n $first || $command != pu@(sh|ll)) ]]; then
    [[ $command == pull ]] && place=(--remote "$first")
    # A remote that does not answer must not hold up the prompt.
    candidates=$(timeout 3 mstore "${place[@]}" ls --json 2>/dev/null |
      sed -nE 's/\\(.)/\1/g; s/^ *"name": "(.*)",$/\1/p')
  fi
  # Not compgen -W, which would expand a name such as $(command).
  while IFS= read -r word; do
    [[ -n $word && $word == "$current"* ]] && COMPREPLY+=("$(printf %q "$word")")
  done <<<"$candidates"
  return 0
}

complete -o default -F _mstore mstore
