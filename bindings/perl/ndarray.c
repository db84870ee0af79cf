#include "ndarray.h"

#include <pdlcore.h>

static Core* core;

static const struct {
  const char* name;
  pdl_datatypes type;
} types[] = {
    {"int8", PDL_SB},       {"uint8", PDL_B},   {"int16", PDL_S},   {"uint16", PDL_US},
    {"int32", PDL_L},       {"uint32", PDL_UL}, {"int64", PDL_LL},  {"int64", PDL_IND},
    {"uint64", PDL_ULL},    {"float32", PDL_F}, {"float64", PDL_D}, {"complex64", PDL_CF},
    {"complex128", PDL_CD},
};
static const size_t type_count = sizeof types / sizeof *types;

/// The text lasts until the end of the Perl statement.
static const char* message_of(pdl_error error) {
  if (!error.error) return NULL;
  SV* message = sv_2mortal(newSVpv(error.message, 0));
  if (error.needs_free) free((void*)error.message);
  return SvPVX(message);
}

/// As PDL's own `SvPDLV`, which would die instead of giving null.
static pdl* pdl_of(SV* ndarray) {
  if (SvROK(ndarray) && SvTYPE(SvRV(ndarray)) == SVt_PVHV) {
    SV** inner = hv_fetchs((HV*)SvRV(ndarray), "PDL", 0);
    if (inner == NULL) return NULL;
    ndarray = *inner;
  }
  if (!sv_isobject(ndarray) || !SvIOK(SvRV(ndarray))) return NULL;
  pdl* found = INT2PTR(pdl*, SvIVX(SvRV(ndarray)));
  return found != NULL && found->magicno == PDL_MAGICNO ? found : NULL;
}

const char* mstore_pdl_connect(void) {
  SV* shared = get_sv("PDL::SHARE", 0);
  if (shared == NULL || !SvOK(shared)) return "PDL has not been loaded";
  core = INT2PTR(Core*, SvIV(shared));
  return core->Version == PDL_CORE_VERSION ? NULL : "MStore was built for another PDL; build it again";
}

const char* mstore_pdl_describe(SV* ndarray, struct mstore_ndarray* out) {
  pdl* source = pdl_of(ndarray);
  if (source == NULL) return "its class derives from PDL, but it holds no ndarray";
  if ((source->state & PDL_NOMYDIMS) && source->trans_parent == NULL) return "it is a null ndarray";
  const char* failure = message_of(core->make_physvaffine(source));
  if (failure != NULL) return failure;
  if (source->state & PDL_BADVAL) {
    return "its bad values would become ordinary numbers; use setbadtonan or setbadtoval, then badflag(0)";
  }
  char* allocation = PDL_REPRP(source);
  *out = (struct mstore_ndarray){
      .data = allocation == NULL ? NULL : allocation + PDL_REPROFFS(source) * core->howbig(source->datatype),
      .allocation = allocation,
      .rank = source->ndims,
      .dims = source->dims,
      .strides = PDL_REPRINCS(source),
  };
  for (size_t i = 0; i < type_count; ++i) {
    if (types[i].type == source->datatype) out->type = types[i].name;
  }
  return NULL;
}

static int unpin(pTHX_ SV* pin, MAGIC* magic) {
  PERL_UNUSED_CONTEXT;
  PERL_UNUSED_ARG(pin);
  // At that stage Perl destroys objects whoever refers to them.
  if (PL_phase != PERL_PHASE_DESTRUCT) ((pdl*)magic->mg_ptr)->state &= ~PDL_DONTTOUCHDATA;
  return 0;
}

SV* mstore_pdl_pin(SV* ndarray) {
  static const MGVTBL unpinning = {.svt_free = unpin};
  pdl* view = pdl_of(ndarray);
  // A view is not enough to hold: once severed, it lets go of its parent.
  pdl* holder = PDL_VAFFOK(view) ? view->vafftrans->from : view;
  SV* pin = newSV(0);
  core->SetSV_PDL(pin, holder);
  if (holder->data != NULL && !(holder->state & PDL_DONTTOUCHDATA)) {
    holder->state |= PDL_DONTTOUCHDATA;
    sv_magicext(pin, NULL, PERL_MAGIC_ext, &unpinning, (const char*)holder, 0);
  }
  return pin;
}

bool mstore_pdl_header(SV* ndarray, int generation, SV** header) {
  pdl* current = pdl_of(ndarray);
  const pdl_datatypes type = current->datatype;
  for (; generation > 0; --generation) {
    // Only slices and their kin write back to their parent.
    const pdl_trans* link = current->trans_parent;
    if (link == NULL || !(link->flags & PDL_ITRANS_DO_DATAFLOW_B)) return false;
    current = link->pdls[0];
    if (current->datatype != type) return false;
  }
  *header = current->hdrsv;
  return true;
}

void mstore_pdl_set_header(SV* ndarray, SV* header) {
  pdl* target = pdl_of(ndarray);
  SvREFCNT_dec((SV*)target->hdrsv);
  target->hdrsv = header;
}

static void release(pdl* ndarray, Size_t owner) {
  ndarray->data = NULL;
  mstore_pdl_release((void*)owner);
}

const char* mstore_pdl_wrap(SV* out, const struct mstore_ndarray* layout, void* owner) {
  pdl* made = core->pdlnew();
  const char* failure = "out of memory";
  if (made != NULL) {
    core->SetSV_PDL(out, made);
    for (size_t i = type_count; i-- > 0;) {
      if (strcmp(types[i].name, layout->type) == 0) made->datatype = types[i].type;
    }
    failure = message_of(core->setdims(made, (PDL_Indx*)layout->dims, layout->rank));
  }
  if (failure == NULL && made->nvals > 0) {
    failure = message_of(core->add_deletedata_magic(made, release, (Size_t)owner));
    if (failure == NULL) {
      made->data = layout->data;
      made->nbytes = made->nvals * (PDL_Indx)core->howbig(made->datatype);
      made->state |= PDL_DONTTOUCHDATA | PDL_ALLOCATED;
      return NULL;
    }
  }
  mstore_pdl_release(owner);
  return failure != NULL ? failure : message_of(core->allocdata(made));
}

const char* mstore_pdl_view(SV* out, SV* parent, int64_t offset, const struct mstore_ndarray* layout) {
  pdl* made = core->pdlnew();
  if (made == NULL) return "out of memory";
  core->SetSV_PDL(out, made);
  return message_of(core->affine_new(pdl_of(parent), made, offset, (PDL_Indx*)layout->dims, layout->rank,
                                     (PDL_Indx*)layout->strides, layout->rank));
}
