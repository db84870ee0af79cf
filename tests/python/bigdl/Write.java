// Wrote the model files in this folder, with Java 8 and the jars of bigdl-dllib 2.4.0, bigdl-core and Spark 2.4.6.
import com.intel.analytics.bigdl.dllib.nn.*;
import com.intel.analytics.bigdl.dllib.nn.abstractnn.*;
import com.intel.analytics.bigdl.dllib.tensor.*;
import com.intel.analytics.bigdl.dllib.utils.Node;
import scala.reflect.ClassTag;
import scala.reflect.ClassTag$;

@SuppressWarnings({"unchecked", "rawtypes"})
public class Write {
  static final ClassTag TAG = ClassTag$.MODULE$.Float();
  static TensorNumericMath.TensorNumeric floats;

  static Linear linear(int inputs, int outputs, String name) {
    return (Linear) new Linear(inputs, outputs, true, null, null, null, null, null, null, TAG, floats).setName(name);
  }

  public static void main(String[] arguments) throws Exception {
    String numeric = TensorNumericMath.TensorNumeric.class.getName() + "$NumericFloat$";
    floats = (TensorNumericMath.TensorNumeric) Class.forName(numeric).getField("MODULE$").get(null);

    // One storage holding 0, 1, 2 and so on, with a tied and a transposed weight.
    Linear a = linear(3, 3, "a"), b = linear(3, 3, "b"), c = linear(3, 3, "c");
    AbstractModule shared = new Sequential(TAG, floats).add(a).add(b).add(c).setName("net");
    float[] flat = (float[]) ((Tensor) shared.getParameters()._1()).storage().array();
    for (int i = 0; i < flat.length; i++) flat[i] = i;
    b.weight().set(a.weight());
    c.weight().set(c.weight().t());
    shared.saveModule("shared.bigdl", null, true);
    shared.saveModule("split.bigdl", "split.bin", true);

    AbstractModule convolution = new SpatialConvolution(4, 6, 3, 3, 1, 1, 0, 0, 2, true, null, null, null, null, null,
        null, true, DataFormat$.MODULE$.apply("NCHW"), TAG, floats).setName("conv");
    AbstractModule plain = new Sequential(TAG, floats).add(convolution).add(linear(100, 12, "fc")).setName("net");
    plain.saveModule("float.bigdl", null, true);
    plain.quantize().saveModule("quantized.bigdl", null, true);

    Node left = linear(2, 2, "left").inputs(new Node[0]), right = linear(2, 2, "right").inputs(new Node[0]);
    Node sum = new CAddTable(false, TAG, TAG, floats, floats).setName("sum").inputs(new Node[] {right, left});
    Node norm = new BatchNormalization(2, 1e-5, 0.1, true, null, null, null, null, TAG, floats).setName("norm")
        .inputs(new Node[] {sum});
    Graph$.MODULE$.apply(new Node[] {left, right}, new Node[] {norm, sum}, scala.Option.empty(), TAG, floats)
        .setName("net").saveModule("graph.bigdl", null, true);
    System.exit(0);
  }
}
