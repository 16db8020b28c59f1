// log4j2.xml runs this as the JVM starts. It compiles the classes beside it with the Groovy in TorchServe's own
// jar, and has five of TorchServe's classes call them. The jar is not changed.
// Bound by the caller: `folder`, this file's, and `options`, the compiler's.

import groovy.transform.CompileStatic
import groovyjarjarasm.asm.ClassReader
import groovyjarjarasm.asm.ClassVisitor
import groovyjarjarasm.asm.ClassWriter
import groovyjarjarasm.asm.MethodVisitor
import groovyjarjarasm.asm.Opcodes
import java.lang.invoke.MethodHandles
import org.codehaus.groovy.control.CompilationUnit
import org.codehaus.groovy.control.Phases

/** Sends `new X(...)` to a subclass of ours, or a method's calls to a static method of ours with the same name. */
@CompileStatic
class Redirection extends ClassVisitor {
    private final String owner, method, ours

    Redirection(ClassVisitor next, String owner, String method, String ours) {
        super(Opcodes.ASM7, next)
        this.owner = owner
        this.method = method
        this.ours = ours
    }

    MethodVisitor visitMethod(int access, String caller, String callerType, String generic, String[] thrown) {
        new MethodVisitor(Opcodes.ASM7, cv.visitMethod(access, caller, callerType, generic, thrown)) {
            void visitTypeInsn(int opcode, String type) {
                mv.visitTypeInsn(opcode, opcode == Opcodes.NEW && type == owner && method == '<init>' ? ours : type)
            }

            void visitMethodInsn(int opcode, String type, String name, String signature, boolean isInterface) {
                if (type != owner || name != method) {
                    mv.visitMethodInsn(opcode, type, name, signature, isInterface)
                } else if (isInterface) {  // the receiver becomes the first argument
                    mv.visitMethodInsn(Opcodes.INVOKESTATIC, ours, name, '(L' + type + ';' + signature.drop(1), false)
                } else {
                    mv.visitMethodInsn(opcode, ours, name, signature, false)
                }
            }
        }
    }
}

/** The compiler loads each class that it looks at, and a loaded class can't be replaced. So it gets copies. */
@CompileStatic
class Copies extends URLClassLoader {
    Copies(URL jar) {
        super([jar] as URL[], ClassLoader.systemClassLoader)
    }

    protected Class<?> loadClass(String name, boolean resolve) {
        name.startsWith('org.pytorch.') ? findLoadedClass(name) ?: findClass(name) : super.loadClass(name, resolve)
    }
}

final String TS = 'org/pytorch/serve/'
final List SOURCES = [
    'Caller', 'RestCaller', 'GrpcUpload', 'GrpcCaller', 'MetricFamily', 'Connection', 'Uploads', 'JobQueue',
    'Batching', 'Worker',
]
// The class to change, another in its package, the call to redirect, and the class of ours that takes it.
final List REDIRECTIONS = [
    ['wlm/WorkLoadManager', 'wlm.WorkerState', TS + 'wlm/WorkerThread', '<init>', 'Worker'],
    ['ServerInitializer', 'ModelServer', 'io/netty/handler/codec/http/HttpObjectAggregator', '<init>', 'Uploads'],
    ['grpcimpl/GRPCInterceptor', 'grpcimpl.GRPCServiceFactory', 'io/grpc/ServerCallHandler', 'startCall', 'GrpcCaller'],
    ['metrics/MetricCache', 'metrics.Dimension', TS + 'metrics/MetricBuilder', 'build', 'MetricFamily'],
    // Last, because it tells the workers that all are in place.
    ['wlm/WorkerLifeCycle', 'wlm.WorkerState', TS + 'util/messages/EnvironmentUtils', 'getEnvString', 'Worker'],
]

def defined = [:]
def define = { String neighbour, byte[] code ->
    def loaded = Class.forName('org.pytorch.serve.' + neighbour, false, ClassLoader.systemClassLoader)
    MethodHandles.privateLookupIn(loaded, MethodHandles.lookup()).defineClass(code)
    defined[new ClassReader(code).className] = code  // asking the class would load those that it names
}

if (new File(System.getProperty('model_server_home'), 'ts/version.txt').text.trim() != '0.12.0') {
    return  // the worker says so
}
def jar = GroovyShell.protectionDomain.codeSource.location
def unit = new CompilationUnit(options, null, new GroovyClassLoader(new Copies(jar), options))
SOURCES.each { unit.addSource(new File(folder, it + '.groovy')) }
unit.compile(Phases.CLASS_GENERATION)
// Java checks a class as it is defined, and may look at those that it uses. Closures are in no list, and go first.
unit.classes.sort { SOURCES.indexOf(it.name.tokenize('.').last()) }.each { define('ModelServer', it.bytes) }

REDIRECTIONS.each { changed, neighbour, callee, name, ours ->
    def writer = new ClassWriter(0)
    def reader = new ClassReader(ClassLoader.getSystemResource(TS + changed + '.class').bytes)
    reader.accept(new Redirection(writer, callee, name, TS + ours), 0)
    define(neighbour, writer.toByteArray())
}

// `radixserve serve` keeps the classes for its next start. They appear all at once, or not at all.
if (System.getenv('RADIXSERVE_SAVE_FIXES')) {
    def saved = new File(System.getenv('RADIXSERVE_SAVE_FIXES'))
    def draft = new File(saved.path + '.' + UUID.randomUUID())
    try {
        defined.each { name, code ->
            new File(draft, name + '.class').tap { parentFile.mkdirs() }.bytes = code
        }
        draft.renameTo(saved)
    } catch (IOException ignored) {  // then it compiles them at each start
    } finally {
        draft.deleteDir()
    }
}
