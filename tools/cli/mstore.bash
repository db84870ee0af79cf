# shellcheck shell=bash
# Bash completion for mstore. Commands and options come from the program's own help, and names from the store.

_mstore() {
  local current=${COMP_WORDS[COMP_CWORD]} command='' store=() word i candidates
  for ((i = 1; i < COMP_CWORD; i++)); do
    word=${COMP_WORDS[i]}
    if [[ $word == --store ]]; then
      # Bash splits --store=DIR into three words.
      [[ ${COMP_WORDS[++i]} == = ]] && ((++i))
      ((i >= COMP_CWORD)) && COMPREPLY=() && return
      store=(--store "${COMP_WORDS[i]}")
    elif [[ -z $command && $word != -* ]]; then
      command=$word
    fi
  done
  COMPREPLY=()
  if [[ $current == -* ]]; then
    candidates=$(mstore ${command:+"$command"} --help 2>/dev/null | sed -nE 's/^  (-.,)?(--[a-z-]+).*/\2/p')
  elif [[ -z $command ]]; then
    candidates=$(mstore --help | sed -nE 's/^  ([a-z]+)  .*/\1/p')
  elif [[ $command != import && $command != convert ]]; then
    candidates=$(mstore "${store[@]}" ls --json 2>/dev/null | sed -nE 's/\\(.)/\1/g; s/^ *"name": "(.*)",$/\1/p')
  fi
  # Not compgen -W, which would expand a name such as $(command).
  while IFS= read -r word; do
    [[ -n $word && $word == "$current"* ]] && COMPREPLY+=("$(printf %q "$word")")
  done <<<"$candidates"
  return 0
}

complete -o default -F _mstore mstore
