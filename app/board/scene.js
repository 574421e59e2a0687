// 3D views that turn together. They share one WebGL context, since browsers allow only a few.

const VERTEX = `#version 300 es
in vec3 point; in float heat;
uniform mat3 view, turn; uniform vec3 zoom;
out vec3 place; out float warmth;
void main() {
  place = view * turn * point; warmth = heat;
  gl_Position = vec4(place.xy * zoom.xy, -place.z * 0.3, 1.0);
  gl_PointSize = zoom.z * (1.0 + 0.6 * heat);
}`;
const FRAGMENT = `#version 300 es
precision highp float;
in vec3 place; in float warmth; uniform vec3 tint; uniform bool balls; out vec4 colour;
void main() {
  vec3 normal = normalize(cross(dFdx(place), dFdy(place)));
  if (balls) {
    vec2 at = gl_PointCoord * vec2(2.0, -2.0) + vec2(-1.0, 1.0);
    if (dot(at, at) > 1.0) discard;
    normal = vec3(at, sqrt(1.0 - dot(at, at)));
  }
  float light = 0.45 + 0.6 * max(dot(normal, vec3(-0.45, 0.65, 0.61)), 0.0);
  light *= 1.0 + (balls ? 0.4 : 0.15) * place.z;
  colour = vec4(mix(tint, vec3(1.0, 0.1, 0.05), warmth) * light, 1.0);
}`;
const IDENTITY = [[1, 0, 0], [0, 1, 0], [0, 0, 1]];

const times = (a, b) => a.map((row) => b.map((_, j) => row.reduce((sum, x, k) => sum + x * b[k][j], 0)));

function decoded(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

class Scene {
  constructor() {
    this.canvas = document.createElement("canvas");
    this.gl = this.canvas.getContext("webgl2", { antialias: true });
    Object.assign(this, { yaw: -0.61, pitch: 0.42, zoom: 0.98, views: [], buffers: new Map() });
    if (!this.gl) return;
    const gl = this.gl;
    this.program = gl.createProgram();
    for (const [kind, source] of [[gl.VERTEX_SHADER, VERTEX], [gl.FRAGMENT_SHADER, FRAGMENT]]) {
      const shader = gl.createShader(kind);
      gl.shaderSource(shader, source);
      gl.compileShader(shader);
      gl.attachShader(this.program, shader);
    }
    ["point", "heat"].forEach((name, at) => gl.bindAttribLocation(this.program, at, name));
    gl.linkProgram(this.program);
    gl.useProgram(this.program);
    gl.enable(gl.DEPTH_TEST);
  }

  clear() {
    for (const { buffer } of this.buffers.values()) this.gl.deleteBuffer(buffer);
    this.buffers.clear();
  }

  // Each view is {canvas, shape, tint, turn}.
  show(views) {
    this.views = views;
    for (const { canvas } of views) {
      canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
      canvas.onpointermove = (event) => event.buttons && this.orbit(event.movementX / 120, event.movementY / 120);
      canvas.onwheel = (event) => {
        event.preventDefault();
        this.zoom = Math.min(Math.max(this.zoom * Math.exp(-event.deltaY / 600), 0.5), 8);
        this.draw();
      };
    }
    this.draw();
  }

  orbit(yaw, pitch) {
    this.yaw += yaw;
    this.pitch = Math.min(Math.max(this.pitch + pitch, -1.57), 1.57);
    this.draw();
  }

  draw() {
    for (const view of this.views) {
      const box = view.canvas.getBoundingClientRect();
      const [width, height] = [box.width, box.height].map((side) => Math.round(side * devicePixelRatio));
      if (!width || !height) continue;
      Object.assign(view.canvas, { width, height });
      const paper = view.canvas.getContext("2d");
      if (!this.gl) paper.fillText("This browser has no WebGL 2.", 10, 20);
      else if (view.shape.points) {
        this.render(view, width, height);
        paper.drawImage(this.canvas, 0, this.canvas.height - height, width, height, 0, 0, width, height);
      }
    }
  }

  render({ shape, tint, turn }, width, height) {
    const gl = this.gl, uniform = (name) => gl.getUniformLocation(this.program, name);
    if (this.canvas.width < width) this.canvas.width = width;
    if (this.canvas.height < height) this.canvas.height = height;
    gl.viewport(0, 0, width, height);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    const count = this.bind(gl.ARRAY_BUFFER, shape.points) / 12;
    gl.vertexAttribPointer(0, 3, gl.FLOAT, false, 0, 0);
    gl.enableVertexAttribArray(0);
    gl.disableVertexAttribArray(1);
    if (shape.heat) {
      this.bind(gl.ARRAY_BUFFER, shape.heat);
      gl.vertexAttribPointer(1, 1, gl.UNSIGNED_BYTE, true, 0, 0);
      gl.enableVertexAttribArray(1);
    }
    const [a, b, c, d] = [Math.cos(this.yaw), Math.sin(this.yaw), Math.cos(this.pitch), Math.sin(this.pitch)];
    const view = times([[1, 0, 0], [0, c, -d], [0, d, c]], [[a, 0, b], [0, 1, 0], [-b, 0, a]]);
    const side = Math.min(width, height) * this.zoom;
    gl.uniformMatrix3fv(uniform("view"), true, view.flat());
    gl.uniformMatrix3fv(uniform("turn"), true, (turn ?? IDENTITY).flat());
    gl.uniform3f(uniform("zoom"), side / width, side / height, Math.max(side * Math.min((shape.heat ? 1.1 : 0.62) / count ** 0.5, 0.022), 2));
    gl.uniform3fv(uniform("tint"), tint);
    gl.uniform1i(uniform("balls"), !shape.faces);
    if (shape.faces) gl.drawElements(gl.TRIANGLES, this.bind(gl.ELEMENT_ARRAY_BUFFER, shape.faces) / 4, gl.UNSIGNED_INT, 0);
    else gl.drawArrays(gl.POINTS, 0, count);
  }

  // Returns the buffer's length in bytes.
  bind(target, text) {
    const gl = this.gl, name = target + text;
    if (!this.buffers.has(name)) {
      const bytes = decoded(text), buffer = gl.createBuffer();
      gl.bindBuffer(target, buffer);
      gl.bufferData(target, bytes, gl.STATIC_DRAW);
      this.buffers.set(name, { buffer, length: bytes.length });
    }
    gl.bindBuffer(target, this.buffers.get(name).buffer);
    return this.buffers.get(name).length;
  }
}
