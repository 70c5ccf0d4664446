#read loss_scale: f32

fn unscale_factor() -> f32 {
#if loss_scale
  return 1.0 / loss_scale[0];
#else
  return 1.0;
#end
}
