// What only Perl needs. It follows the shared interface, whose typemaps it uses.
%inline %{
void connect_to_pdl() { mstore::host::connect_to_pdl(); }

/// For a path among options, where a string would be text.
mstore::Value path_bytes(const mstore::facade::Path& path) { return mstore::Bytes(path.bytes); }

/// The real dtype of an ndarray, as a save would see it.
mstore::Value dtype_of(const mstore::Value& ndarray) {
  const auto* scalar = ndarray.get_if<mstore::Scalar>();
  return std::string(mstore::info(scalar ? scalar->dtype : ndarray.as<mstore::TensorView>().dtype()).name);
}
%}

%perlcode %{
package MStore::Native;

# Every class here inherits this. A new thread gets no copy of a handle, so none is freed twice.
sub CLONE_SKIP { return 1 }

# It connects to PDL, and a script may have used only one of the other modules.
require MStore;
%}
